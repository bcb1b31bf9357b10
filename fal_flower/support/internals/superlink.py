"""Flower's SuperLink as an ASGI app, for a server of our own to serve."""

import sys
from typing import Any
from unittest.mock import patch

FLEET_ROUTES = frozenset(
    f"/v1/fleet/{name}"
    for name in (
        *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
        *("pull-messages", "push-messages", "pull-object", "push-object"),
        "confirm-message-received",
    )
)
RUNTIME_ROUTES = "/v1/runtime/"


def superlink_app(arguments: list[str]) -> Any:
    """`arguments` are those of `flower-superlink`."""
    from flwr.superlink.cli.flower_superlink import (
        SuperLinkLifespan,
        _parse_superlink_lifespan_config,
    )
    from flwr.superlink.main import create_app

    with patch.object(sys, "argv", ["flower-superlink", *arguments]):
        return create_app(_parse_superlink_lifespan_config(), SuperLinkLifespan)
