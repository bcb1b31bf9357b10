"""A real site's cap, as a Rényi filter (Feldman and Zrnic 2021).

A server may choose each charge from the results of the earlier ones. The sum of their Rényi
divergences still bounds the whole, if its order and its limit were fixed beforehand. So the order
follows from the cap alone.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fal_flower.privacy import renyi
from fal_flower.privacy.accounting import Charge, divergences, shown
from fal_flower.support.errors import PublicError


class Cap(NamedTuple):
    epsilon: float
    delta: float

    def spent(self, charges: Iterable[Charge]) -> float:
        """Return the charges' epsilon, at the order that lets plain Gaussian noise do the most."""
        added = renyi.conversion(self.delta)
        index = np.argmax((self.epsilon - added) / renyi.ORDERS)
        divergence = divergences(charges)[index]
        return max(0.0, float(divergence + added[index])) if divergence else 0.0


def within_cap(spent: Sequence[Charge], ahead: Sequence[Charge], cap: Cap | None) -> bool:
    return cap is None or cap.spent([*spent, *ahead]) <= cap.epsilon


def check_cap(spent: Sequence[Charge], ahead: Sequence[Charge], cap: Cap | None) -> None:
    if cap and not within_cap(spent, ahead, cap):
        advice = "train with a smaller dp-epsilon, or ask the site's owner"
        if cap.spent(spent) > 0.98 * cap.epsilon:
            advice = "that leaves too little for any run, unless the site's owner raises it"
        raise PublicError(
            f"it has spent ε = {shown(cap.spent(spent))}, and this run would take it to "
            f"{shown(cap.spent([*spent, *ahead]))} at δ = {cap.delta:g}, above the cap in its "
            f"site.toml, which is {cap.epsilon:g}; {advice}"
        )
