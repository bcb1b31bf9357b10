"""What virtual clients hold in memory between messages, as a real node does in `context.state`."""

from collections.abc import Callable
from contextlib import ExitStack

from flwr.app import ArrayRecord, RecordDict

from fal_flower.federation.server.update_store import update_store
from fal_flower.federation.transport.messages import FROZEN
from strategies.arrays import Arrays
from strategies.replies import records_of, to_arrays, to_record


class NodeStates:
    """Memory could not hold a model for each client, so arrays go to a file that has no name."""

    def __init__(self) -> None:
        self._small: dict[int, RecordDict] = {}
        self._arrays: dict[int, dict[str, Arrays]] = {}
        self._file = ExitStack()
        self._hold: Callable[[Arrays], Arrays] | None = None

    def take(self, client: int) -> RecordDict:
        state = self._small.pop(client, RecordDict())
        for key, arrays in self._arrays.pop(client, {}).items():
            state[key] = to_record(arrays)
        if not self._arrays:
            self.close()
        return state

    def keep(self, client: int, state: RecordDict) -> None:
        """The grid has the frozen weights, once for all clients."""
        state.pop(FROZEN, None)
        for key, record in records_of(state, ArrayRecord).items():
            self._hold = self._hold or self._file.enter_context(update_store())
            self._arrays.setdefault(client, {})[key] = self._hold(to_arrays(record))
            del state[key]
        if state:
            self._small[client] = state

    def close(self) -> None:
        self._file.close()
        self._hold = None
