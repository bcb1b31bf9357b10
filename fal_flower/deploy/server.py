"""The server's program, which `server/start.sh` runs in its folder: a SuperLink behind the gate."""

import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import uvicorn

from fal_flower.deploy.gate import Gate
from fal_flower.support.internals.superlink import superlink_app

OPERATOR = "operator.sha256"


def serve(host: str, port: int) -> None:
    here = Path.cwd()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        public = socket.create_server((host, port), family=family)
    except OSError as error:
        sys.exit(
            f"Error: cannot listen on {host}, port {port}: {error.strerror}. See BIND in start.sh"
        )
    inner = socket.create_server(("127.0.0.1", 0))
    # Only the holder of this may take the ServerApp's task, so another user here cannot.
    (runtime := here / "runtime.secret").unlink(missing_ok=True)
    runtime.touch(0o600)
    runtime.write_text(secrets.token_hex())
    shared = ["--superexec-auth-secret-file", str(runtime)]
    tls = {"certfile": str(here / "server.pem"), "keyfile": str(here / "server.key")}
    app = superlink_app(
        [
            *(f"--ssl-{kind}={path}" for kind, path in tls.items()),
            f"--ssl-ca-certfile={here / 'ca.crt'}",
            f"--database={here / 'state.db'}",
            *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
            *("--isolation=process", *shared),
        ]
    )
    gate = Gate(app, (here / OPERATOR).read_text().strip(), inner.getsockname())
    config = uvicorn.Config(
        gate,
        interface="asgi3",
        ws="none",
        proxy_headers=False,
        access_log=False,
        timeout_graceful_shutdown=3,  # a streamed log would keep it waiting
        ssl_certfile=tls["certfile"],
        ssl_keyfile=tls["keyfile"],
    )
    executor = ["flower-superexec", *shared, f"--root-certificates={here / 'ca.crt'}"]
    executor += [f"--runtime-api-address=127.0.0.1:{gate.inner[1]}", f"--parent-pid={os.getpid()}"]
    with subprocess.Popen(executor) as process:
        try:
            print(f"The SuperLink is running on {host}, port {port}", flush=True)
            uvicorn.Server(config).run([public, inner])
        finally:
            process.terminate()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
