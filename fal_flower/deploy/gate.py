"""Who may ask the SuperLink for what."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from fal_flower.support.internals.superlink import FLEET_ROUTES, RUNTIME_ROUTES

Scope: TypeAlias = MutableMapping[str, Any]

HEADER = "fal-flower-operator"

_MOST_BYTES = 2**24  # Flower sends arrays in pieces of 5 MiB


def digest(secret: bytes) -> str:
    return hashlib.sha256(secret.strip()).hexdigest()


@dataclass(frozen=True)
class Gate:
    """An ASGI app that passes on what is listed here, and nothing else.

    `operator` is the digest of the operator's secret. `inner` is the loopback address and port on
    which the server's own ServerApp processes reach it.
    """

    app: Callable[[Scope, Any, Any], Awaitable[None]]
    operator: str
    inner: tuple[str, int]

    def admits(self, scope: Scope) -> bool:
        if scope["type"] != "http":
            return bool(scope["type"] == "lifespan")
        if tuple(scope["server"]) == self.inner:
            return bool(scope["path"].startswith(RUNTIME_ROUTES))
        headers = dict(scope["headers"])
        if scope["method"] == "POST" and scope["path"] in FLEET_ROUTES:
            # Flower checks the site's signature, but only once it has read the whole body.
            length = headers.get(b"content-length", b"")
            sized = length.isdigit() and b"transfer-encoding" not in headers
            return sized and int(length) <= _MOST_BYTES
        offered = headers.get(HEADER.encode(), b"")
        return hmac.compare_digest(digest(offered), self.operator)

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if self.admits(scope):
            await self.app(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 404, "headers": []})
            await send({"type": "http.response.body", "body": b""})
