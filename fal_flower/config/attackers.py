"""Where sites may be made to lie: in a simulation, and with no guarantee that it would void."""

from collections.abc import Iterator

from fal_flower.config.schema import Config
from fal_flower.support.errors import PublicError


def refuse_at_real_sites(config: Config) -> None:
    if config.attackers or config.attacker != "none":
        raise PublicError(
            "attackers and attacker make sites lie, and are for simulations alone; drop both from "
            "a deployment"
        )


def conflicts(config: Config, *, sites_known: bool) -> Iterator[str]:
    """Yield what does not go with the config's `attackers`, each with its fix."""
    if not config.attackers:
        return
    part, chosen = config.part("attacker"), f"attacker={config.attacker}"
    if config.attacker == "none":
        yield f"attackers={config.attackers} needs an attacker, such as attacker=sign-flip"
    if sites_known and config.attackers >= config.clients:
        yield (
            f"attackers={config.attackers} leaves none of the {config.clients} clients honest, "
            f"and only honest ones are scored; lower it"
        )
    if config.secure_aggregation and config.forges:
        yield (
            f"with secure-aggregation=true, the simulator sees no single update, so {chosen} "
            f"cannot forge or scale one; use label-flip, backdoor or false-loss, with no "
            f"attacker-scale"
        )
    if config.privacy == "site" and part.needs_single_updates:
        yield (
            f"with privacy=site, {chosen} would let one honest update move several, which the "
            f"noise does not allow for; use label-flip or backdoor"
        )
    if config.protects_examples and part.poisons_data:
        yield (
            f"with privacy=example, the guarantee covers neither the examples that {chosen} "
            f"makes nor its figures; use sign-flip, ipm, alie or false-loss"
        )
