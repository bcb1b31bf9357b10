"""Certify a model on examples, wherever the two came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clients.bounds.rules import UnboundedError
from clients.voting import DependentDrawsError, Vote
from fal_flower.assembly.voting import vote_of
from fal_flower.audit.certificates.journal import Journal
from fal_flower.audit.certificates.provers import BoundProver, VoteProver
from fal_flower.audit.certificates.record import Certificate
from fal_flower.audit.examine import Effort, targeting
from fal_flower.audit.record import by_group, share, uselessness
from fal_flower.audit.subject import People, Subject
from fal_flower.audit.verdict import LARGER, SMALLER
from fal_flower.config.schema import Config
from fal_flower.support.errors import InputError
from fal_flower.support.events import Show

_MOST_BATCH, _BATCH_VALUES = 64, 2**15
_LITTLE = 0.1  # of the clean accuracy


@dataclass(frozen=True, kw_only=True)
class Method(Effort):
    """`quick` stops at interval bounds. The others are for smoothing."""

    sigma: float | None = None
    draws: int | None = None
    confidence: float | None = None

    WORK: ClassVar = "a certificate"
    NOT_OFFERED: ClassVar = ("full", "restarts")

    def vote(self, rho: float, norm: str, config: Config | None = None) -> Vote | None:
        """Return the vote that certifies this radius, or None where bounds do."""
        settings = self.sigma, self.draws, self.confidence
        if norm == "l1":
            raise InputError("there is no certificate for norm=l1; there are for linf and l2")
        if norm == "linf":
            if any(setting is not None for setting in settings):
                raise InputError("sigma, draws and confidence are for smoothing, under norm=l2")
            return None
        if self.quick:
            raise InputError("quick is for norm=linf; to smooth faster, lower draws or examples")
        vote = vote_of(config, *settings)
        if rho > (most := vote.radius(vote.draws)):
            raise InputError(
                f"{vote.draws:,} draws at sigma={vote.sigma:g} can certify at most rho={most:.3g}, "
                f"and not {rho:g}; raise sigma or draws"
            )
        return vote


class Proofs(NamedTuple):
    right: NDArray[np.bool_]
    radii: NDArray[np.float64]
    people: People

    def figures(self, rho: float, rows: NDArray[np.bool_]) -> dict[str, Any]:
        found = share(self.radii[rows] >= rho, None if self.people is None else self.people[rows])
        found["certified_accuracy"] = found.pop("robust_accuracy")
        return {"clean_accuracy": float(self.right[rows].mean()), **found}


def prove(
    subject: Subject, vote: Vote | None, method: Method, show: Show, journal: Journal
) -> tuple[Certificate, Proofs]:
    model, examples, classes = subject.model, subject.examples, subject.classes
    rho, movable, seed = subject.rho, subject.movable, subject.seed
    name = "smoothing" if vote else "intervals" if method.quick else "crown"
    with targeting(subject, method, show) as (target, _, told), _explaining_refusals():
        sample = target.examples[:2].x
        prover = (
            VoteProver(target.model, sample, movable, vote, seed)
            if vote
            else BoundProver(target.model, sample, movable, rho, linear=not method.quick)
        )
        settings = [name, rho, movable, seed, vote and asdict(vote), len(examples), str(model)]
        journal.resume(settings, [] if target.random else model(sample).flatten().tolist())
        size = 1 if vote else max(1, min(_MOST_BATCH, _BATCH_VALUES // examples.values))
        target.progress.begin("Certifying", len(examples) - len(journal.proofs))
        try:
            for first in range(len(journal.proofs), len(examples), size):
                proofs = prover(*target.examples[first : first + size], first)
                journal.add(proofs)
                target.progress.count(len(proofs))
        finally:
            journal.save()
        labels = examples.labels.cpu().numpy()
    answers, right, radii, by_intervals, abstained = map(
        np.array, zip(*journal.proofs, strict=True)
    )
    warnings = [*told, *uselessness(answers, labels, classes)]
    found = Proofs(right, radii, subject.people)
    by_class = by_group(partial(found.figures, rho), labels, "class", classes)
    curve = {0.0: right} | {f * rho: radii >= f * rho for f in (*SMALLER, 1, *LARGER)}
    if (radii >= rho).sum() < _LITTLE * right.sum():
        remedy = "attack=gaussian" if vote else "objective=ibp"
        warnings.append(
            f"Little is certified. That does not show that the model is weak: a model is seldom "
            f"certifiable unless it was trained with {remedy}"
        )
    own = {"interval_accuracy": by_intervals.mean()}
    record = Certificate(
        **found.figures(rho, np.ones_like(right)),
        **(asdict(vote) | {"abstained": abstained.mean()} if vote else own),
        balanced_certified_accuracy=np.mean([entry["certified_accuracy"] for entry in by_class]),
        warnings=warnings,
        rho=rho,
        norm=subject.norm,
        method=name,
        by_class=by_class,
        by_radius=[{"rho": r, "certified_accuracy": held.mean()} for r, held in curve.items()],
    )
    return record, found


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    try:
        yield
    except UnboundedError as error:
        raise InputError(
            f"the model cannot be certified under linf, because {error}. docs/certificates.md "
            f"lists what has bounds. Smoothing, under norm=l2, takes any model"
        ) from None
    except DependentDrawsError as error:
        raise InputError(str(error)) from None
