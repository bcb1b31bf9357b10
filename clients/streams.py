"""torch's random streams for one client in one round."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from clients.model_state import same_draws
from clients.seeds import seed_sequence

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Streams:
    """One stream per purpose, so that switching one part on cannot disturb another."""

    seed: int
    round: int = 0
    client: int = 0
    device: torch.device = CPU

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self._seed(purpose))

    @contextmanager
    def as_global(self, purpose: str) -> Iterator[None]:
        """Lend a stream to code that takes no generator, such as dropout and initialisers."""
        with same_draws(self.device):
            torch.default_generator.manual_seed(self._seed(purpose))
            if self.device.type == "cuda":
                with torch.cuda.device(self.device):
                    torch.cuda.manual_seed(self._seed(purpose))
            yield

    def _seed(self, purpose: str) -> int:
        sequence = seed_sequence(self.seed, purpose, self.round, self.client)
        return int(sequence.generate_state(1, np.uint64)[0])
