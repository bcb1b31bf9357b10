"""Joining a federation, staying in it, and the reasons for being refused."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar

import httpx

from fal_flower.deploy.site.log import log
from fal_flower.support.errors import RunError
from fal_flower.support.internals.fleet import HEARTBEAT_SECONDS, MOST_FAST, MOST_SLOW, Fleet

_Result = TypeVar("_Result")

_NODE_ID = Path("node-id")
_RETRY_EVERY = 2  # seconds


@contextmanager
def joined(fleet: Fleet) -> Iterator[None]:
    node_id, stop = _activate(fleet), threading.Event()
    _NODE_ID.write_text(str(node_id))
    log(f"Joined, with SuperNode ID {node_id}")

    def beat() -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            with suppress(httpx.HTTPError):  # the next poll meets the same error, and says so
                fleet.beat()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        stop.set()
        with suppress(httpx.HTTPError):
            fleet.deactivate(node_id)


def patiently(call: Callable[[], _Result], deadline: float = float("inf")) -> _Result:
    """Outlast a link or a SuperLink that is down, until the monotonic `deadline`."""
    failed = False
    while True:
        try:
            result = call()
        except httpx.HTTPError as error:
            answered = isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error
            if answered or time.monotonic() > deadline:
                raise
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise RunError(
                    f"the server's certificate is not from this folder's ca.crt, or is out of date "
                    f"by this machine's clock: {error}"
                ) from None
            if not failed:
                log(f"Cannot reach the SuperLink, and trying again: {error!r}")
            failed = True
            time.sleep(_RETRY_EVERY)
        else:
            if failed:
                log("Reached the SuperLink")
            return result


def refusal(response: httpx.Response) -> RunError:
    """Flower says only that it refuses, but its answer carries the server's time."""
    ahead = 0.0
    with suppress(KeyError, ValueError):
        ahead = time.time() - parsedate_to_datetime(response.headers["date"]).timestamp()
    if response.status_code == httpx.codes.UNAUTHORIZED and not -MOST_SLOW + 2 < ahead < MOST_FAST:
        side = "ahead of" if ahead > 0 else "behind"
        return RunError(
            f"this machine's clock is about {abs(ahead):.0f} s {side} the server's, and Flower "
            f"allows {MOST_FAST} s ahead and {MOST_SLOW} s behind; set both clocks by NTP"
        )
    return RunError(
        f"the SuperLink refuses this site (HTTP {response.status_code}). Has the operator run "
        f"register.sh, is this the registered key, and is the site running nowhere else?"
    )


def _activate(fleet: Fleet) -> int:
    try:
        return patiently(fleet.activate)
    except httpx.HTTPStatusError:
        if not (known := _NODE_ID.read_text() if _NODE_ID.exists() else "").isdecimal():
            raise
    # The SuperLink takes a site that was killed for alive, for a minute.
    fleet.deactivate(int(known))
    time.sleep(4)  # so that the server sees it gone, and stops waiting for the reply that was lost
    return patiently(fleet.activate)
