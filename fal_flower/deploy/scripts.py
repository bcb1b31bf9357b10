"""The commands of a federation, as shell scripts that work from any folder."""

CONNECTION = "federation"

_ENTER = """\
cd "$(dirname "$0")"
export FLWR_HOME="$PWD" FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
"""
_PYTHON = "exec python -P -m fal_flower.deploy"


def _script(purpose: str, body: str) -> str:
    return f"#!/bin/sh\n# {purpose}\nset -eu\n{body}"


def superlink(host: str, port: int) -> str:
    return _script(
        "Start the SuperLink. Set BIND to listen on another address, such as 0.0.0.0 behind NAT.",
        f'{_ENTER}{_PYTHON}.server "${{BIND:-{host}}}" {port}\n',
    )


def supernode(site: int) -> str:
    return _script(
        f"Start site {site}, on the terms in site.toml. Usage: start.sh DATA_PATH",
        f"""\
data=$(realpath "${{1:?give the path of the data of this site}}")
[ -e "$data" ] || {{ echo "There is no data at $data" >&2; exit 2; }}
{_ENTER}\
[ -f key ] || {{ echo "Copy this site's private key to $PWD/key" >&2; exit 2; }}
{_PYTHON}.site "$data"
""",
    )


def flwr() -> str:
    return _script(
        f"Run `flwr` with the operator's secret, as in: flwr.sh ls {CONNECTION}",
        f'{_ENTER}{_PYTHON}.operating "$@"\n',
    )


def register(sites: int) -> str:
    lines = (
        f"./flwr.sh supernode register site-{site}.pub {CONNECTION}\n" for site in range(sites)
    )
    return _script(
        "Register every site's public key. Running this again does no harm.",
        _ENTER + "".join(lines),
    )


def run() -> str:
    return _script(
        "Start or resume the run. Arguments go to `flwr run`, as in: run.sh -c 'rounds=50'",
        f'{_ENTER}exec ./flwr.sh run app {CONNECTION} --stream "$@"\n',
    )
