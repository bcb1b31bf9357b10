"""A site's answers to the messages that bring a model, or its state."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from numpy.typing import NDArray
from torch import Tensor, nn

from clients.fast.fallbacks import collecting_fallbacks, fallback_warning
from clients.score_bins import Curves
from fal_flower import plugins
from fal_flower.assembly.client import Noise, build_client
from fal_flower.assembly.layers import roles_of
from fal_flower.assembly.model import model_for
from fal_flower.assembly.trial import try_model
from fal_flower.config.schema import Config
from fal_flower.data.examples import Splits
from fal_flower.federation.site import recounting
from fal_flower.federation.site.gate import NOISED
from fal_flower.federation.site.lying import backdoor_counts, poisoned
from fal_flower.federation.site.models import lent_model
from fal_flower.federation.transport.counts import counting, detailing
from fal_flower.federation.transport.messages import (
    STARTING_LOCAL,
    STARTING_STATE,
    RunBrief,
    SiteBrief,
    config_record,
    read_arrays,
)
from fal_flower.plugins.logged_metrics import collecting
from fal_flower.plugins.site import Site, training_at
from fal_flower.runs.class_prior import temperature
from fal_flower.runs.stores import Contents, SiteStore
from fal_flower.support.compute import pick_device, reproducibly
from fal_flower.support.errors import PublicError, RunError
from strategies.arrays import Arrays
from strategies.replies import to_record


@dataclass(frozen=True)
class Request:
    """A message's content, and all that the site brings to it."""

    content: RecordDict
    run: RunBrief
    site: SiteBrief
    config: Config
    shard: Splits
    client: int
    frozen: Arrays
    store: SiteStore

    @property
    def round(self) -> int:
        return int(config_record(self.content, "config")["server-round"])  # type: ignore[arg-type]

    def kept(self) -> Contents:
        """Return the version of the store that counts or, before any, what the site begins with."""
        if self.site.version:
            return self.store.load(self.site.version)
        return Contents(*(read_arrays(self.content, n) for n in (STARTING_LOCAL, STARTING_STATE)))

    def save(self, new: Contents) -> None:
        self.store.save(self.round, new, keep=(self.site.version, self.site.best))

    def weights(self, model: nn.Module, local: Arrays) -> dict[str, NDArray[Any]]:
        """A site that has no local tensors yet begins with those of a fresh `model`."""
        own = set(
            roles_of(model, self.config, self.run.roles.frozen).local
            if self.config.local_layers
            else ()
        )
        given = {**read_arrays(self.content, "arrays"), **self.frozen, **local}
        tensors = model.state_dict()
        # Or a server could have a stored tensor, or the last one trained, pass for a shared one.
        if (
            own != {*self.run.roles.local}
            or local.keys() - own
            or tensors.keys() - own - given.keys()
        ):
            raise PublicError(
                "the server's shared and local tensors are not those of the run's config"
            )
        return {n: given[n] if n in given else t.numpy().copy() for n, t in tensors.items()}


def trial(request: Request) -> RecordDict:
    config, weights = request.config, read_arrays(request.content, "arrays")
    with reproducibly(config.threads, config.device):
        found = try_model(config, request.shard, request.run.task, weights)
    return RecordDict({"site": ConfigRecord({"findings": found.model_dump_json()})})


def take_over(request: Request) -> RecordDict:
    """Store the state that the server kept for this site."""
    request.store.save(request.round, request.kept(), keep=())
    return RecordDict({"site": ConfigRecord({"stored": True})})


def train(
    request: Request, noise: Noise | None = None, save: Callable[[Contents], None] | None = None
) -> RecordDict:
    """`save` takes the new version of the store, in place of the store itself."""
    config, task, roles = request.config, request.run.task, request.run.roles
    own, kept = config.for_site(request.site.keys), request.kept()
    mean_state = read_arrays(request.content, "mean-state")
    state = kept.state or {name: np.zeros_like(array) for name, array in mean_state.items()}
    with (
        _working(own) as notes,
        collecting() as logged,
        lent_model(config, task, fresh=bool(roles.local and not kept.local)) as model,
    ):
        weights, device = request.weights(model, kept.local), pick_device(own.device)

        def start_model() -> nn.Module:
            copy = model_for(config, task)
            copy.load_state_dict(_tensors(weights, device))
            return copy.to(device)

        site = Site(request.site.name, request.client, request.round, model, start_model)
        site.state.update(_tensors(kept.plugins, device))
        with training_at(site):
            poison = partial(poisoned, config, task, request.client)
            worker = build_client(
                own, request.shard, task, request.client, request.round, model, noise, poison
            )
            worker.take_states(state, mean_state, local=roles.local, moments=kept.moments)
            trained, examples, figures = worker.fit([*weights.values()], _when(request))
        comparable = bool(config.site_sections)
        noised = {
            name: worker.private_figure(name, request.round, comparable=comparable)
            for name in (noise.figures if noise else ())
        }
        if comparable and config.weighs and config.part("strategy").needs and not noise:
            figures = worker.comparable_figures(request.round)
        after = dict(zip(weights, trained, strict=True))
        new = Contents(
            roles.only("local", after),
            _arrays(worker.outcome.state if mean_state else {}, "a correction's state"),
            _arrays(site.state, "current_site().state"),
            _arrays(worker.outcome.moments, "with keep-moments, the optimiser's state"),
        )
    _check(new, state)
    metrics: Any = {"num-examples": examples, "steps": worker.outcome.steps, **figures}
    reply = RecordDict({"arrays": to_record(roles.only("shared", after))})
    reply["metrics"] = MetricRecord(metrics)
    reply["site"] = notes
    if noise:
        reply[NOISED] = MetricRecord({**noised})
    if state:
        # A robust mean of changes would add up its errors for ever. From the mean, they fade.
        base = mean_state if config.defends else state
        reply["state-change"] = to_record({n: new.state[n] - base[n] for n in state})
    if any(vars(new).values()) or request.site.version:
        (save or request.save)(new)
        notes["stored"] = True
    if request.round == 1 and not noise and plugins.imports_code(config):
        from fal_flower.assembly.cost import flops_per_example

        # A report counts our own parts itself, but imports nobody else's.
        # The count is not worth a failed run.
        with suppress(Exception), reproducibly(own.threads, own.device):
            notes["flops"] = flops_per_example(
                config, task.input.shape, len(task.labels), pretrained=task.pretrained
            )
    if means := logged.means():
        reply["logged"] = MetricRecord({**means})
    return reply


def evaluate(request: Request, state: RecordDict) -> RecordDict:
    """Of the site's own keys, only those that say where it computes apply.

    The held-out examples' scores go into the node's `state`, unless they must get noise.
    """
    config, task = request.config, request.run.task
    own, local = config.for_site(request.site.keys), request.kept().local
    placed = config.model_copy(update={"device": own.device})
    with (
        _working(own) as notes,
        lent_model(config, task, fresh=bool(request.run.roles.local and not local)) as model,
    ):
        weights = request.weights(model, local)
        worker = build_client(placed, request.shard, task, request.client, None, model)
        _, examples, figures = worker.evaluate([*weights.values()], _when(request))
        counts = counting(worker.scores, task.input.encode(request.shard.test))
        if config.plants_backdoor:
            counts["backdoor"] = backdoor_counts(config, task, request.shard, request.client, model)
    site, curves = request.site, {}
    for split, found in worker.details.items():
        logits = found["logits"] / temperature(config)
        curves[split] = Curves.of(logits, found["labels"], site.offsets, site.pooled_offsets)
        counts.update(detailing(split, found["confusion"], curves[split]))
    if not config.noises_scores:
        recounting.keep(state, curves)
    metrics: Any = {"num-examples": examples, **figures}
    return RecordDict(
        {
            "metrics": MetricRecord(metrics),
            "counts": counts,
            "site": notes,
        }
    )


def _when(request: Request) -> dict[str, Any]:
    return {"server-round": request.round}


@contextmanager
def _working(config: Config) -> Iterator[ConfigRecord]:
    """Yield a record that says, once the work is done, where and how it ran."""
    notes, began = ConfigRecord({"device": pick_device(config.device).type}), time.perf_counter()
    with reproducibly(config.threads, config.device), collecting_fallbacks() as reasons:
        yield notes
    notes["seconds"] = time.perf_counter() - began
    if reasons:
        notes["fallback"] = fallback_warning(reasons)


def _tensors(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def _arrays(tensors: Mapping[str, Tensor], what: str) -> Arrays:
    arrays, name = {}, ""
    try:
        for name, tensor in tensors.items():
            arrays[name + ""] = tensor.detach().cpu().numpy()
    except (AttributeError, TypeError) as error:
        raise RunError(
            f"{what} must map names to tensors that NumPy can hold ({name}: {error})"
        ) from None
    return arrays


def _check(new: Contents, state: Arrays) -> None:
    """The server never sees these arrays, so it cannot refuse them."""
    if {n: a.shape for n, a in new.state.items()} != {n: a.shape for n, a in state.items()}:
        raise RunError("a correction's new_state must keep the state's names and shapes")
    for name, array in new.local.items():
        if not np.isfinite(array).all():
            raise RunError(f"training diverged, and left NaN or infinity in {name}; lower lr")
