"""The guarantee that a run gives: each site's noise and epsilon, and what is not covered."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

from clients.private.plan import sample_rate, steps_per_round
from fal_flower.config.schema import Config
from fal_flower.config.sites import entries_by_client
from fal_flower.privacy.accounting import Charge, epsilon, noise_for
from fal_flower.support.events import Event
from strategies.sampling import participants

COUNTS_NOISE = 10
"""Class counts get this many times a step's noise, so that they cost little of the budget."""

_MEANINGLESS = 10  # an epsilon at which the odds that it bounds pass 20,000 to 1
_NOT_COVERED = {
    "example": [
        "each site's number of examples, its class names unless it declares them, and the input's "
        "shape or the names and kinds of its columns",
        "the test and validation examples: their scores are exact, unless the site withholds them",
        "a person who has several examples, beyond the guarantee for each one",
        "what is decided from a site's files as a whole, such as the scale of the pixels",
        "in a simulation, the text of errors, and the hash that names a dataset from Python",
        "how long a site takes, and whether it fails",
        "any other run on the same data, whose epsilon adds to this one's",
    ],
    "site": [
        "the server, which sees every update and knows who took part",
        "every file of the run folder but model.safetensors and averaged.safetensors",
        "the number of clients, the classes, and the input's shape, ranges and categories",
        "after balanced softmax, the classes' frequencies, which predictions and exports hold",
        "any other run on the same data, whose epsilon adds to this one's",
    ],
}
_VOID = "everything, since whoever knows dp-seed can remove the noise"


class Workload(NamedTuple):
    """What a site does with its training examples under `privacy=example`."""

    rate: float
    steps: int
    figures: tuple[str, ...]
    """What it reports each round for the weighting rule. Each costs as much as a step."""
    counts_classes: bool

    @classmethod
    def of(cls, config: Config, entry: str, kept: int) -> Self:
        """`kept` is how many people the site trains on, without those held out for validation."""
        own = config.for_site(entry)
        needs = config.part("strategy").needs if config.weighs else ()
        return cls(
            sample_rate(kept, own.batch_size),
            steps_per_round(kept, own.batch_size, own.local_epochs, own.local_steps),
            # The server asks any rule that reads a report for its loss.
            ("adversarial-loss", *["drift"] * ("drift" in needs)) if needs else (),
            own.reads_counts,
        )

    @property
    def uses(self) -> int:
        return self.steps + len(self.figures)

    def charges(self, noise: float, rounds: int) -> list[Charge]:
        counts = Charge(COUNTS_NOISE * noise, 1.0, int(self.counts_classes and rounds > 0))
        return [Charge(noise, self.rate, rounds * self.uses), counts]


class SiteGuarantee(BaseModel):
    site: str
    epsilon: float
    noise: float
    rounds: int
    """Those in which it trains."""
    workload: Workload


class Guarantee(BaseModel):
    """`privacy` in `run.json`. Its epsilons are those of the whole run, finished or not."""

    unit: Literal["example", "site"]
    epsilon: float
    """Under `example`, the largest site's, since the sites hold different examples."""
    delta: float
    noise: float
    """Under `example`, the least of any site."""
    clip: float
    holds: bool
    """False if the noise is not secret."""
    sites: list[SiteGuarantee]
    not_covered: list[str]

    def spent(self, config: Config, number: int, charged: Mapping[str, int]) -> float:
        """Return the epsilon after round `number`, given the rounds `charged` to each client."""
        if self.unit == "site":
            return epsilon([Charge(self.noise, config.fraction, number)], self.delta)
        return max(site.epsilon for site in self._after(charged))

    def covering(self, charged: Mapping[str, int]) -> Self:
        """Allow for any site that has been asked for more rounds than were planned."""
        rounds = {str(c): max(s.rounds, charged.get(str(c), 0)) for c, s in enumerate(self.sites)}
        if not (sites := self._after(rounds)):
            return self
        return self.model_copy(update={"sites": sites, "epsilon": max(s.epsilon for s in sites)})

    def _after(self, charged: Mapping[str, int]) -> list[SiteGuarantee]:
        return [
            _site(site.site, site.workload, site.noise, charged.get(str(client), 0), self.delta)
            for client, site in enumerate(self.sites)
        ]


def plan_guarantee(
    config: Config, names: Sequence[str], sizes: Mapping[int, int], earlier: Guarantee | None = None
) -> Guarantee | None:
    """`sizes` is each client's training examples. A resumed run keeps its `earlier` noise."""
    if config.privacy == "none":
        return None
    delta, sites = config.dp_delta, []
    if config.privacy == "site":
        charges = partial(_of_sampled_clients, config)
        noise = (
            earlier.noise
            if earlier
            else config.dp_noise or noise_for(config.dp_epsilon, delta, charges)
        )
        total = epsilon(charges(noise), delta)
    else:
        sites = list(_sites(config, names, sizes, earlier))
        noise, total = min(site.noise for site in sites), max(site.epsilon for site in sites)
    return Guarantee(
        unit="site" if config.privacy == "site" else "example",
        epsilon=total,
        delta=delta,
        noise=noise,
        clip=config.dp_clip,
        holds=not config.dp_seed,
        sites=sites,
        not_covered=[_VOID] if config.dp_seed else _NOT_COVERED[config.privacy],
    )


def announcement(
    found: Guarantee, sizes: Mapping[int, int], earlier: Guarantee | None = None
) -> list[Event]:
    units = max(sizes.values()) if found.unit == "example" else len(sizes)
    noises = sorted({site.noise for site in found.sites} | {found.noise})
    noise = f"{noises[0]:g}" + f" to {noises[-1]:g}" * (len(noises) > 1)
    note = (
        f"Privacy for each {found.unit}: ε = {shown(found.epsilon)} at δ = {found.delta:g} for the "
        f"whole run, with a noise multiplier of {noise} and a clipping norm of {found.clip:g}"
    )
    if found.unit == "site":
        note += ". This trusts the server, which sees every update"
    warnings = []
    if not found.holds:
        warnings.append("dp-seed makes the noise repeatable, so this run gives no privacy")
    if found.epsilon > _MEANINGLESS:
        fix = "more clients and a smaller fraction" if found.unit == "site" else "more noise"
        warnings.append(
            f"ε = {shown(found.epsilon)} is too large to mean much; below {_MEANINGLESS} needs "
            f"{fix}, or fewer rounds"
        )
    if found.delta * units >= 1:
        warnings.append(
            f"dp-delta={found.delta:g} allows one {found.unit} in {units:,} to be exposed "
            f"outright; set it well below 1/{units}"
        )
    if earlier and found.epsilon > earlier.epsilon:
        warnings.append(
            f"Extending this run raises its ε from {shown(earlier.epsilon)} to "
            f"{shown(found.epsilon)}"
        )
    return [Event("note", note), *(Event("warning", text) for text in warnings)]


def shown(value: float) -> str:
    """Round up, so that a guarantee is never overstated.

    >>> shown(0.8436), shown(3.0)
    ('0.85', '3.00')
    """
    return f"{-(-round(value * 100, 6) // 1) / 100:.2f}"


def _of_sampled_clients(config: Config, noise: float) -> list[Charge]:
    return [Charge(noise, config.fraction, config.rounds)]


def _sites(
    config: Config, names: Sequence[str], sizes: Mapping[int, int], earlier: Guarantee | None
) -> Iterator[SiteGuarantee]:
    """The server knows who trains, so a site is credited only for the rounds that it sits out."""
    draws = (
        participants(len(names), config.fraction, seed=config.seed, server_round=number + 1)
        for number in range(config.rounds)
    )
    rounds, entries = Counter(c for draw in draws for c in draw), entries_by_client(config, names)

    @cache
    def calibrated(work: Workload, count: int) -> float:
        charges = partial(work.charges, rounds=max(1, count))
        return config.dp_noise or noise_for(config.dp_epsilon, config.dp_delta, charges)

    for client, name in enumerate(names):
        if earlier:
            work, noise = earlier.sites[client].workload, earlier.sites[client].noise
        else:
            work = Workload.of(config, entries.get(client, ""), sizes[client])
            noise = calibrated(work, rounds[client])
        yield _site(name, work, noise, rounds[client], config.dp_delta)


def _site(name: str, work: Workload, noise: float, rounds: int, delta: float) -> SiteGuarantee:
    spent = epsilon(work.charges(noise, rounds), delta)
    return SiteGuarantee(site=name, epsilon=spent, noise=noise, rounds=rounds, workload=work)
