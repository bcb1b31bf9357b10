"""Federated adversarial learning on Flower, Ray and PyTorch.

Names are imported on first use, so that `--help` and a config error need no torch.
"""

import ast
from importlib import import_module, resources
from typing import TYPE_CHECKING, Any

from fal_flower.support import siblings

__version__ = "0.3.0"

if TYPE_CHECKING:
    from fal_flower.exports import *  # noqa: F403
else:
    _HOMES = {
        alias.name: statement.module
        for statement in ast.parse((resources.files(__name__) / "exports.py").read_bytes()).body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'fal_flower' has no attribute {name!r}")
        siblings.check()
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
