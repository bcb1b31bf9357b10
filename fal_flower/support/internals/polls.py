"""Long polling: the SuperLink holds a poll until there is something to answer it with."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import Any

SITE_SECONDS, SERVERAPP_SECONDS = 3, 0.2
WAIT = (b"prefer", b"wait=%d" % SITE_SECONDS)
"""The header of RFC 7240. A stock SuperNode lacks it, and would hold up its replies if held."""


class HeldPolls:
    """An ASGI middleware, for requests that Flower has parsed. It only delays them."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._unread = defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(0))
        self._answered, self._change = set[str](), asyncio.Condition()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        request: Any = scope.get("state", {}).get("protobuf_request")
        path = "" if request is None else scope["path"]
        with suppress(TimeoutError):
            if path == "/v1/fleet/pull-messages" and WAIT in scope["headers"]:
                await asyncio.wait_for(self._unread[request.node.node_id].acquire(), SITE_SECONDS)
            elif path == "/v1/runtime/pull-messages":
                await self._until_answered(set(request.message_ids))
        await self._app(scope, receive, send)
        if path == "/v1/runtime/push-messages":
            for message in request.messages_list:
                self._unread[message.metadata.dst_node_id].release()
        elif path == "/v1/fleet/push-messages":
            async with self._change:
                for reply in request.messages_list:
                    self._answered.add(reply.metadata.reply_to_message_id)
                self._change.notify_all()

    async def _until_answered(self, questions: set[str]) -> None:
        try:
            async with asyncio.timeout(SERVERAPP_SECONDS), self._change:
                await self._change.wait_for(lambda: questions <= self._answered)
        finally:
            self._answered -= questions
