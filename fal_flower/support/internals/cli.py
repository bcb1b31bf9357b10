"""The `flwr` command, with a header on every request, and an exit code that tells the truth."""

import time
from collections.abc import Callable
from http import HTTPStatus
from importlib import import_module
from typing import Any
from unittest.mock import patch

from flwr.cli.app import app
from flwr.cli.cli_client_interceptor import CliClientHttpInterceptor
from flwr.cli.log import start_stream
from flwr.common.constant import Status, SubStatus
from flwr.proto.control_pb2 import ListRunsRequest

_PATIENCE = 15  # seconds, from the end of a run's log to its final status


def flwr(arguments: list[str], headers: dict[str, str], failed: Callable[[str], object]) -> None:
    """`failed` is told why, if the gate refuses or a streamed run has not completed."""
    intercept = CliClientHttpInterceptor.intercept

    def with_headers(self: Any, context: Any, call_next: Any) -> Any:
        context.request.headers.update(headers)
        response = intercept(self, context, call_next)
        if response.status_code == HTTPStatus.NOT_FOUND and "content-type" not in response.headers:
            failed(
                "Error: the server does not accept this secret; are both folders from one deploy?"
            )
        return response

    def stream(run_id: int, client: Any) -> None:
        start_stream(run_id, client)
        deadline = time.monotonic() + _PATIENCE
        while True:
            status = client.ListRuns(ListRunsRequest(run_id=run_id)).run_dict[run_id].status
            if status.status == Status.FINISHED or time.monotonic() > deadline:
                break
            time.sleep(0.25)
        if status.sub_status != SubStatus.COMPLETED:
            state = status.sub_status or f"is still {status.status}"
            failed(f"Error: run {run_id} {state}. {status.details}")

    with (
        patch.object(CliClientHttpInterceptor, "intercept", with_headers),
        patch.object(import_module("flwr.cli.run.run"), "start_stream", stream),
    ):
        app(arguments, prog_name="flwr")
