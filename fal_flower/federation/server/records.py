"""A round's outcome, as the run folder records it."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import RecordDict

from fal_flower.config.schema import Config
from fal_flower.data.facts import DataFacts
from fal_flower.federation.server.failures import status
from fal_flower.federation.server.priors import Priors
from fal_flower.federation.transport.messages import read_logged
from fal_flower.privacy.guarantee import Guarantee
from fal_flower.runs.checkpoint import Checkpoint
from fal_flower.runs.tables import Row
from strategies.rounds import Aggregate


def client_rows(number: int, sites: Sequence[str], result: Aggregate) -> list[Row]:
    rows: list[Row] = [
        {"round": number, "client": client, "status": "idle", "weight": 0.0, "site": name}
        for client, name in enumerate(sites)
    ]
    for client, failure in result.rejected.items():
        rows[client]["status"] = status(failure)
    for (client, examples, loss, _), weight in zip(result.reports, result.weights, strict=True):
        rows[client].update(status="ok", examples=examples, adversarial_loss=loss, weight=weight)
    return rows


def withheld_rows(number: int, sites: Sequence[str]) -> list[Row]:
    """The guarantee of `privacy=site` rests on nobody learning who took part."""
    return [
        {"round": number, "client": client, "status": "withheld", "site": name}
        for client, name in enumerate(sites)
    ]


def logged_rows(
    number: int, replies: Mapping[int, RecordDict], at_server: Mapping[str, float]
) -> list[Row]:
    """The server's own figures have no client."""
    logged = [*((client, read_logged(reply)) for client, reply in replies.items()), ("", at_server)]
    return [
        {"round": number, "client": str(client), "name": name, "value": value}
        for client, figures in logged
        for name, value in figures.items()
    ]


def findings(
    config: Config, data: DataFacts, privacy: Guarantee | None, priors: Priors, state: Checkpoint
) -> dict[str, Any]:
    """Return the fields of `run.json` that depend on the method."""
    norm, perturbs_all = state.weight_norm, config.smoothing == "rsa" and not config.local_layers
    return {
        "privacy": privacy and privacy.covering(config, state.charged),
        "logit_offsets": priors.offsets_at(state),
        "flops_per_example": state.flops_per_example,
        "gamma_over_weight_norm": config.gamma / norm if norm and perturbs_all else None,
        "resolved": config.resolved()
        | {
            "model": config.network_for(data.input.shape),
            "alpha": state.alpha,
            "device": state.device,
        },
    }
