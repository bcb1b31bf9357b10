"""Lay the rules' choices under the user's keys."""

from collections.abc import Mapping
from typing import Any

from fal_flower.auto import rules
from fal_flower.auto.survey import survey
from fal_flower.config import parse
from fal_flower.config.schema import Config
from fal_flower.config.unused_keys import unused_keys
from fal_flower.support.errors import InputError

# Keys that go with any others, to stand in until the rules have chosen.
_STAND_INS = {"strategy": "vfal", "local-steps": 1}


def choose(given: Mapping[str, Any]) -> tuple[Config, list[str], list[str]]:
    """Return the config, the warnings of its unused keys, and a line for each choice."""
    stand_ins = _STAND_INS | ({"model": rules.PRETRAINED} if _pretrained(given) else {})
    config = parse.load(None, stand_ins | dict(given))
    facts, keys, made = survey(config), dict(given), []
    for rule in rules.RULES:
        choice = rule(facts, config, given)
        if choice is None or next(iter(choice.keys)) in keys:
            continue
        own = {key: value for key, value in choice.keys.items() if key not in keys}
        try:
            config = parse.load(None, stand_ins | keys | own)
        except InputError:  # the user's keys rule it out
            continue
        keys |= own
        made.append((own, choice.reason))
    unused = unused_keys(parse.load(None, keys)).keys() - given.keys()
    used = {key: value for key, value in keys.items() if key not in unused}
    lines = [
        f"  {words}\n      {reason}"
        for own, reason in made
        if (words := " ".join(f"{key}={value}" for key, value in own.items() if key in used))
    ]
    return *parse.load_with_warnings(None, used), ["auto chose these keys:", *lines] * bool(lines)


def _pretrained(given: Mapping[str, Any]) -> bool:
    return str(given.get("init")).strip().lower() == "pretrained"
