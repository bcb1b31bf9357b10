"""The proofs made so far, kept on disk so that the same command resumes."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fal_flower import __version__
from fal_flower.audit.certificates.provers import Proof
from fal_flower.support import files

_SAVE_EVERY = 10  # seconds


class Journal:
    """`subject` names the weights and the examples. With no `path`, nothing is kept."""

    def __init__(self, path: Path | None = None, subject: Sequence[object] = ()) -> None:
        self.proofs: list[Proof] = []
        self._path, self._subject, self._saved = path, list(subject), time.monotonic()
        self._heading: dict[str, object] = {}

    def resume(self, settings: Sequence[object], logits: list[float]) -> None:
        """Earlier proofs count only with the same settings, and the same `logits` on a sample."""
        subject = json.dumps([__version__, *self._subject, *settings])
        self._heading = {"subject": subject, "logits": logits}
        with suppress(OSError, ValueError, KeyError, TypeError):
            kept = json.loads(self._path.read_bytes() if self._path else "")
            if kept["subject"] == subject and np.allclose(kept["logits"], logits, 1e-4, 1e-5):
                self.proofs = [Proof(*proof) for proof in kept["proofs"]]

    def add(self, proofs: list[Proof]) -> None:
        self.proofs += proofs
        if time.monotonic() - self._saved > _SAVE_EVERY:
            self.save()

    def save(self) -> None:
        if self._path and self.proofs:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            files.replace(self._path, json.dumps(self._heading | {"proofs": self.proofs}).encode())
        self._saved = time.monotonic()
