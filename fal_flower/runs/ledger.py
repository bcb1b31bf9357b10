"""A site's record of the privacy that it has spent. It never goes back."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from fal_flower.config.schema import Config
from fal_flower.data.examples import Splits
from fal_flower.privacy.accounting import Charge, merged
from fal_flower.runs.stores import Store
from fal_flower.support.errors import InputError, PublicError
from strategies.arrays import Arrays

_STORED = "stored/"


class Account(BaseModel):
    """What one run has cost the site."""

    charges: tuple[Charge, ...] = ()
    rounds: int = 0
    labels: list[str] = []
    class_counts: list[float] = []
    """With noise, for these `labels`. They are drawn once, and so are charged once."""

    def charge(self, charges: Iterable[Charge]) -> None:
        self.charges, self.rounds = merged([*self.charges, *charges]), self.rounds + 1


class Ledger(BaseModel):
    """It also holds the last reply, so that one write both charges for a reply and keeps it."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    runs: dict[str, Account] = {}
    split: str = ""
    """At a real site: which examples are for training, and which are held out."""
    request: str = ""
    """A hash of the last request to train."""
    reply_figures: dict[str, dict[str, Any]] = {}
    reply_arrays: dict[str, Any] = {}
    stored: dict[str, Any] = {}
    """The version of the store that the reply stands on."""

    @property
    def charges(self) -> list[Charge]:
        return [charge for account in self.runs.values() for charge in account.charges]

    def joined(self, other: Self) -> Self:
        """Return a ledger with the charges of both. All else is this one's, if it has been used."""
        if not self.model_dump(exclude_defaults=True):
            return other
        runs = dict(self.runs)
        for run, account in other.runs.items():
            # A server chooses the names of its runs, so one name may stand for two.
            while runs.setdefault(run, account) != account:
                run += "+"
        return self.model_copy(update={"runs": runs})

    def encode(self) -> bytes:
        text = self.model_dump_json(exclude={"reply_arrays", "stored"}).encode()
        held = self.reply_arrays | {_STORED + name: a for name, a in self.stored.items()}
        arrays: Arrays = {name: np.asarray(array, order="C") for name, array in held.items()}
        return save({**arrays, "ledger": np.frombuffer(text, np.uint8)})

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """Raises `ValueError` if it is damaged."""
        try:
            arrays = load(content)
            ledger = cls.model_validate_json(arrays.pop("ledger").tobytes())
        except (SafetensorError, KeyError, ValidationError) as error:
            raise ValueError(str(error)) from None
        for name in [name for name in arrays if name.startswith(_STORED)]:
            ledger.stored[name.removeprefix(_STORED)] = arrays.pop(name)
        ledger.reply_arrays = arrays
        return ledger


def read_ledger(store: Store) -> Ledger:
    try:
        return Ledger() if (content := store.read_ledger()) is None else Ledger.decode(content)
    except ValueError:
        raise PublicError(
            f"its privacy ledger, {store.ledger.name}, is damaged, so it cannot know what it has "
            f"spent; restore it from a backup"
        ) from None


def fix_split(store: Store, shard: Splits, config: Config) -> None:
    """Held-out examples are scored exactly, so no run may turn training examples into them."""
    ledger, split = read_ledger(store), f"validation-share={config.validation_share!r}"
    if not ledger.split:
        ledger.split = f"{split} {shard.fingerprint}"
        store.write_ledger(ledger.encode())
    elif (then := ledger.split.partition(" ")[0]) != split:
        raise PublicError(
            f"its first private run had {then}, and every later one must have the same"
        )
    elif ledger.split != f"{split} {shard.fingerprint}":
        raise InputError(
            f"its data, or the keys that read it, differ from those that {store.ledger} was begun "
            f"with. Restore them. Only for data that shares no example with that, move the ledger "
            f"away"
        )
