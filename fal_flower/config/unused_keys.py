"""Keys that other keys leave with no effect."""

from collections.abc import Callable, Iterable

from fal_flower.config.schema import Config

_ONLY_WITH = {
    "shared-percent": ("partition", "skew"),
    "concentration": ("partition", "dirichlet"),
    "attack-steps": ("attack", "pgd"),
    "attack-step-size": ("attack", "pgd", "fast", "fast-unclipped", "n-fgsm"),
    "gamma": ("smoothing", "rsa"),
    "noise-samples": ("smoothing", "rsa"),
    "shared-attack": ("smoothing", "rsa"),
    "awp-scale": ("smoothing", "awp"),
    "beta": ("objective", "trades", "mart"),
    "momentum": ("optimizer", "sgd"),
    "weight-decay": ("optimizer", "sgd", "adam"),
    "alpha": ("strategy", "sfal"),
    "favoured-share": ("strategy", "sfal"),
    "trim-share": ("aggregator", "trimmed-mean", "krum"),
    "server-lr": ("server-optimizer", "momentum", "adam"),
    "server-momentum": ("server-optimizer", "momentum", "adam"),
}
# Each names the keys, the key that silences them, and when it does.
_SILENCED: list[tuple[tuple[str, ...], str, Callable[[Config], object]]] = [
    (("clients",), "partition", lambda c: c.partition == "natural"),
    (("local-epochs",), "local-steps", lambda c: c.local_steps),
    (("rho-warmup", "shared-attack"), "attack", lambda c: c.attack == "none"),
    (("width",), "model", lambda c: ":" in c.model),
    (
        ("normalization",),
        "model",
        lambda c: ":" in c.model or c.model in ("two-layer", "nin", "mnist-cnn", "mlp"),
    ),
    (("alpha", "favoured-share"), "aggregator", lambda c: not c.weighs),
    (("strategy",), "aggregator", lambda c: not c.weighs and c.strategy != "vfal"),
]


def unused_keys(config: Config) -> dict[str, str]:
    """Return the keys that have no effect, each with the reason.

    >>> unused_keys(Config(smoothing="ssa"))["gamma"]
    'it needs smoothing=rsa'
    """
    values, idle = config.flat(), dict[str, str]()
    for keys, other, silences in _SILENCED:
        if silences(config):
            idle |= dict.fromkeys(keys, f"{other}={values[other]} does not use it")
    for key, (other, *wanted) in _ONLY_WITH.items():
        if values[other] not in wanted:
            idle[key] = f"it needs {other}={' or '.join(wanted)}"
    if unused := [key for key in config.plugin_sections if ":" not in values[key]]:
        idle["plugin-options"] = f"its section {unused[0]} needs {unused[0]} to be a plug-in"
    return idle


def unused_key_warnings(given: Iterable[str], *configs: Config) -> list[str]:
    """Warn of the `given` keys that have no effect in any of the configs."""
    idle = [unused_keys(config) for config in configs]
    return [
        f"{key} has no effect: {idle[0][key]}" for key in given if all(key in each for each in idle)
    ]
