"""The exact commands of a federation, as shell scripts that work from any folder."""

CONNECTION = "federation"

_FIRST_NODE_PORT = 9094
_ENTER = """\
cd "$(dirname "$0")"
export FLWR_HOME="$PWD" FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
"""


def _script(purpose: str, body: str) -> str:
    return f"#!/bin/sh\n# {purpose}\nset -eu\n{body}"


def superlink(host: str, port: int) -> str:
    return _script(
        "Start the SuperLink. Set BIND to listen on another address, such as 0.0.0.0 behind NAT.",
        f"""{_ENTER}\
exec flower-superlink --host "${{BIND:-{host}}}" --port {port} \\
  --ssl-ca-certfile "$PWD/ca.crt" --ssl-certfile "$PWD/server.pem" \\
  --ssl-keyfile "$PWD/server.key" --enable-supernode-auth --database "$PWD/state.db" \\
  --disable-runtime-dependency-installation
""",
    )


def supernode(site: int, address: str) -> str:
    return _script(
        f"Start site {site}'s SuperNode. Usage: start.sh DATA_PATH",
        f"""\
data=$(realpath "${{1:?give the path of the data of this site}}")
[ -e "$data" ] || {{ echo "There is no data at $data" >&2; exit 2; }}
{_ENTER}\
[ -f key ] || {{ echo "Copy this site's private key to $PWD/key" >&2; exit 2; }}
exec flower-supernode --superlink '{address}' --root-certificates ca.crt \\
  --auth-supernode-private-key key --host 127.0.0.1 --port "${{PORT:-{_FIRST_NODE_PORT + site}}}" \\
  --node-config "partition-id={site} data-path=\\"$data\\""
""",
    )


def register(sites: int) -> str:
    lines = (f"flwr supernode register site-{site}.pub {CONNECTION}\n" for site in range(sites))
    return _script("Register every site's public key, once.", _ENTER + "".join(lines))


def run() -> str:
    return _script(
        "Start or resume the run. Arguments go to `flwr run`, as in: run.sh -c 'rounds=50'",
        f'{_ENTER}exec flwr run app {CONNECTION} --stream "$@"\n',
    )
