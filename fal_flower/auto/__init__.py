"""The preset `auto`, which chooses a run's keys from facts about its training data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fal_flower.config import parse
from fal_flower.config.schema import Config
from fal_flower.config.values import match


class Configured(NamedTuple):
    config: Config
    warnings: list[str]
    choices: list[str]
    """Lines that say what `auto` chose, and why."""


def configure(source: str | Path | None, keys: Mapping[str, Any]) -> Configured:
    """Lay `keys` over a preset or a file. `auto` reads the data, and leaves only ordinary keys."""
    if not is_auto(source):
        return Configured(*parse.load_with_warnings(source, keys), [])
    from fal_flower.auto.choosing import choose

    return Configured(*choose(parse.canonical(keys)))


def is_auto(source: str | Path | None) -> bool:
    return isinstance(source, str) and bool(match(source, [parse.AUTO]))


def advice(source: str | Path | None, config: Config) -> list[str]:
    """Mention `auto` to a user who trains on other data with the demo's keys."""
    tuned = config.model_fields_set & {"lr", "optimizer", "objective"}
    if source is not None or tuned or config.dataset == "digits":
        return []
    return [
        "The default keys were made for the demo. For keys that suit this data, use the preset "
        'auto: `fal-flower run auto dataset=… rho=…`, or `fal_flower.run("auto", …)`'
    ]
