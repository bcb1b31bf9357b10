"""The operator's program, which `operator/flwr.sh` runs in its folder: `flwr`, with the secret."""

import sys
from pathlib import Path

from fal_flower.deploy.gate import HEADER

SECRET = "secret"


def main() -> None:
    from fal_flower.support.internals.cli import flwr

    try:
        secret = Path(SECRET).read_text().strip()
    except OSError as error:
        sys.exit(f"Error: cannot read {Path(SECRET).absolute()}: {error.strerror}")
    flwr(sys.argv[1:], {HEADER: secret}, failed=sys.exit)


if __name__ == "__main__":
    main()
