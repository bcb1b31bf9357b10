"""The operator's program, which `operator/flwr.sh` runs in its folder: `flwr`, with the secret."""

import sys
from pathlib import Path

from fal_flower.deploy.gate import HEADER
from fal_flower.deploy.proxy import bypass_for_loopback

SECRET = "secret"


def main() -> None:
    from fal_flower.support.internals.cli import flwr

    try:
        secret = Path(SECRET).read_text().strip()
    except OSError as error:
        sys.exit(f"Error: cannot read {Path(SECRET).absolute()}: {error.strerror}")
    bypass_for_loopback()
    flwr(sys.argv[1:], {HEADER: secret}, failed=sys.exit)


if __name__ == "__main__":
    main()
