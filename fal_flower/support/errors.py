"""The failures that are reported without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The config, the data or a folder cannot be used. The command exits with code 2."""


class PublicError(InputError):
    """One whose cause says nothing about the data, so that even a private site may send it."""


class BudgetSpentError(PublicError):
    """A site has no privacy budget left for this round. The run goes on without it."""


class RunError(RuntimeError):
    """A run began and could not go on. The command exits with code 1."""


class EngineError(RunError):
    """A Ray process died. The launcher restarts the engine from the last round."""


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch has no error type for the CPU's memory.
        if not (isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        raise RunError(
            "the machine ran out of memory; close other programs, or use fewer or smaller inputs"
        ) from error


def cause(error: BaseException) -> str:
    """Return the message without the traceback that another process may have appended."""
    return str(error).partition("\nTraceback")[0]
