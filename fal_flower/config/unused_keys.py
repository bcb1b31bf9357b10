"""Keys that other keys leave with no effect."""

from collections.abc import Callable, Iterable

from fal_flower.config.parts import KINDS
from fal_flower.config.privacy import DP_KEYS
from fal_flower.config.schema import Config
from fal_flower.config.values import TIMM

# Each names the keys, the key that silences them, and when it does.
_SILENCED: list[tuple[tuple[str, ...], str, Callable[[Config], object]]] = [
    (("best-by",), "validation-share", lambda c: not c.validation_share),
    (("clients",), "partition", lambda c: c.partition == "natural"),
    (DP_KEYS, "privacy", lambda c: c.privacy == "none"),
    (("exact-scores",), "privacy", lambda c: not c.protects_examples),
    (("init-is-public",), "privacy", lambda c: c.privacy == "none"),
    (("init-is-public",), "init", lambda c: not c.init),
    (("eval-train-size",), "privacy", lambda c: c.protects_examples),
    (
        ("attacker", "attacker-scale", "false-loss", "backdoor-class", "backdoor-share"),
        "attackers",
        lambda c: not c.attackers,
    ),
    (("upsample",), "model", lambda c: not c.model.startswith(TIMM)),
    (("local-epochs",), "local-steps", lambda c: c.local_steps),
    (
        ("rho-delay", "rho-warmup", "shared-attack"),
        "attack",
        lambda c: c.without_attack == "attack",
    ),
    (
        ("attack", "attack-steps", "attack-step-size", "noise-sigma", "shared-attack"),
        "objective",
        lambda c: c.trains_bounds,
    ),
    (("crop-padding",), "augment", lambda c: "crop" not in c.augment),
    (("balanced-softmax",), "objective", lambda c: c.part("objective").adds_prior),
    (
        ("keep-moments",),
        "momentum",
        lambda c: "momentum" in c.part("optimizer").keys and not c.momentum,
    ),
    (("alpha", "favoured-share"), "aggregator", lambda c: not c.weighs),
    (("strategy",), "aggregator", lambda c: not c.weighs and c.strategy != "vfal"),
]


def _readers() -> dict[str, dict[str, list[str]]]:
    """Map each key that only some choices read to the keys that choose, and those choices."""
    readers = {"shared-percent": {"partition": ["skew"]}}
    readers["concentration"] = {"partition": ["dirichlet"]}
    for chooser, kind in KINDS.items():
        for name, part in kind.parts.items():
            for key in part.keys:
                readers.setdefault(key, {}).setdefault(chooser, []).append(name)
    return readers


def unused_keys(config: Config) -> dict[str, str]:
    """Return the keys that have no effect, each with the reason.

    >>> unused_keys(Config(smoothing="ssa"))["gamma"]
    'it needs smoothing=rsa'
    """
    unused = dict[str, str]()
    for keys, other, silences in _SILENCED:
        if silences(config):
            unused |= dict.fromkeys(keys, f"{other}={config.value(other)} does not use it")
    for key, readers in _readers().items():
        if all(config.value(chooser) not in wanted for chooser, wanted in readers.items()):
            needs = (f"{chooser}={' or '.join(wanted)}" for chooser, wanted in readers.items())
            unused[key] = (
                f"model={config.network} does not use it"
                if "model" in readers
                else f"it needs {', or '.join(needs)}"
            )
    if idle := [key for key in config.plugin_sections if ":" not in config.value(key)]:
        unused["plugin-options"] = f"its section {idle[0]} needs {idle[0]} to be a plug-in"
    return unused


def unused_key_warnings(given: Iterable[str], *configs: Config) -> list[str]:
    """Warn of the `given` keys, and of sites' own, that have no effect in any of the configs."""
    unused = [unused_keys(own) for config in configs for own in (config, *config.site_configs())]
    warnings = [
        f"{key} has no effect: {unused[0][key]}"
        for key in given
        if all(key in each for each in unused)
    ]
    warnings += [
        f"{key} has no effect at site {site}: {reason}"
        for config in configs
        for site, keys in config.site_sections.items()
        for key, reason in unused_keys(config.for_site(site)).items()
        if key in keys
    ]
    return list(dict.fromkeys(warnings))
