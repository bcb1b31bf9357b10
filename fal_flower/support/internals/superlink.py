"""Flower's SuperLink as an ASGI app, for a server of our own to serve."""

import asyncio
import sys
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any
from unittest.mock import patch

from fal_flower.support.internals.inline import is_inline

FLEET_ROUTES = frozenset(
    f"/v1/fleet/{name}"
    for name in (
        *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
        *("pull-messages", "push-messages", "pull-object", "push-object"),
        "confirm-message-received",
    )
)
RUNTIME_ROUTES = "/v1/runtime/"
HOLD_SECONDS = 3
WAIT = ("prefer", f"wait={HOLD_SECONDS}")
"""The header with which a site asks that its poll be held until there is a message (RFC 7240)."""

_RESTARTED = "The server was restarted; run.sh resumes the run."


def superlink_app(arguments: list[str]) -> Any:
    """`arguments` are those of `flower-superlink`."""
    from flwr.common.constant import Status, SubStatus
    from flwr.superlink.cli.flower_superlink import (
        SuperLinkLifespan,
        _parse_superlink_lifespan_config,
    )
    from flwr.superlink.main import create_app
    from starlette.middleware import Middleware

    class Lifespan(SuperLinkLifespan):
        """Flower's own would open more ports, if the environment asked for them."""

        def startup(self) -> None:
            # Sites would go on with the last server's runs, and those not yet begun would start.
            state = self.state_factory.state()
            for run in state.get_run_info(
                statuses=[Status.PENDING, Status.STARTING, Status.RUNNING]
            ):
                state.finish_task(run.primary_task_id or 0, SubStatus.FAILED, _RESTARTED)
                state.cleanup_run(run.run_id)

    with patch.object(sys, "argv", ["flower-superlink", *arguments]):
        app = create_app(_parse_superlink_lifespan_config(), Lifespan)
    app.user_middleware.append(Middleware(_HeldPolls))  # the last, so behind the check of the key
    _keep_tidy(app.state.linkstate_factory.state())
    return app


class _HeldPolls:
    """Lets a site hear of a message at once, though it asks only every few seconds."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._unread = defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(0))

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        path, state = scope.get("path"), scope.get("state", {})
        asks_to_wait = tuple(map(str.encode, WAIT)) in scope.get("headers", ())
        if path == "/v1/fleet/pull-messages" and asks_to_wait and "protobuf_request" in state:
            unread = self._unread[state["protobuf_request"].node.node_id]
            with suppress(TimeoutError):
                await asyncio.wait_for(unread.acquire(), HOLD_SECONDS)
        await self._app(scope, receive, send)
        if path == f"{RUNTIME_ROUTES}push-messages" and "protobuf_request" in state:
            for message in state["protobuf_request"].messages_list:
                self._unread[message.metadata.dst_node_id].release()


def _keep_tidy(state: Any) -> None:
    """Until a run ends, Flower would keep its unanswered messages, and inline ones' sessions."""
    store = state.store_message_and_object_tree

    def storing(message: Any, tree: Any, session_id: str) -> Any:
        with state.session():
            expired = "DELETE FROM message_ins WHERE created_at + ttl < :now"
            state.query(expired, {"now": time.time()})
            stored, missing = store(message, tree, session_id)
            if is_inline(message.has_content(), tree):
                state._cleanup_push_session(session_id, cleanup_messages=False)
        return stored, missing

    state.store_message_and_object_tree = storing
