"""A proxy that the environment names is for other machines."""

import os


def bypass_for_loopback() -> None:
    """httpx obeys `HTTPS_PROXY` for 127.0.0.1 too, where Flower's processes meet."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if listed != "*":
        hosts = f"{listed},127.0.0.1,::1,localhost".lstrip(",")
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
