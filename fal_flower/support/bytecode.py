"""What a function's compiled code does, and which names it reaches for."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from types import CodeType


def behaviour(code: CodeType) -> list[object]:
    """Leave out the file, the line numbers and the names of local variables."""
    arguments = inspect.getargs(code), code.co_argcount, code.co_posonlyargcount
    return [repr(arguments), code.co_code, code.co_exceptiontable, code.co_consts, code.co_names]


def names(code: CodeType) -> list[str]:
    """Return the names of the attributes and the globals that it uses."""
    return [name for block in _blocks(code) for name in block.co_names]


def global_names(code: CodeType) -> list[str]:
    """A class's body, within the function, loads them with `LOAD_NAME`."""
    steps = (step for block in _blocks(code) for step in dis.get_instructions(block))
    return [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]


def imported_modules(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield all that its `import` statements name, of which some may be no modules."""
    for block in _blocks(code):
        steps = [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    base = resolve_name("." * level.argval + step.argval, package)
                    yield base
                    yield from (f"{base}.{member}" for member in members.argval or ())


def _blocks(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _blocks(inner)
