"""What becomes of each of a model's tensors in a federation."""

from typing import Literal, TypeAlias

from pydantic import BaseModel

from strategies.arrays import Arrays

Role: TypeAlias = Literal["shared", "frozen", "local"]


class Roles(BaseModel):
    """Each tensor has one role. One that is not listed is shared: sent and averaged every round."""

    frozen: list[str] = []
    """Those that training never changes, and so are sent only once."""
    local: list[str] = []
    """Those that each site trains and keeps for itself."""

    def only(self, role: Role, model: Arrays) -> Arrays:
        """Return the model's arrays that have this role.

        >>> Roles(frozen=["a"], local=["b"]).only("shared", {"a": 1, "b": 2, "c": 3})
        {'c': 3}
        """
        roles = dict.fromkeys(self.local, "local") | dict.fromkeys(self.frozen, "frozen")
        return {name: model[name] for name in model if roles.get(name, "shared") == role}
