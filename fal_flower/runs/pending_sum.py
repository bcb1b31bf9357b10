"""The server's note of a securely aggregated round that may be unmasked, but is not committed."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fal_flower.support import files
from fal_flower.support.errors import InputError

PENDING_SUM = "uncommitted-sum.json"


class _Note(BaseModel):
    round: int
    weights: dict[int, float]


@dataclass(frozen=True)
class PendingSum:
    folder: Path

    def read(self, number: int) -> dict[int, float]:
        if not (path := self.folder / PENDING_SUM).exists():
            return {}
        try:
            note = _Note.model_validate_json(path.read_bytes())
        except ValidationError:
            raise InputError(f"{path} is damaged; restore it or remove it, to resume") from None
        return note.weights if note.round == number else {}

    def write(self, number: int, weights: dict[int, float]) -> None:
        note = _Note(round=number, weights=weights)
        files.replace_json(self.folder / PENDING_SUM, note.model_dump())
