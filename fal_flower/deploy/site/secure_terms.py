"""The `[secure-aggregation]` table of `site.toml`."""

from collections.abc import Iterable
from pathlib import Path

import tomli_w
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import UserConfig
from pydantic import BaseModel, ConfigDict, Field

from fal_flower.deploy.credentials import openssh, parse_public_key
from fal_flower.support.errors import InputError
from strategies.secure.limits import LEAST_SITES, MOST_SITES

_HEADING = """
# With `required`, this site refuses a run that would send its update unmasked. `peers` has every
# site's public key, from site 0 on. Check each with its owner, by a way that avoids the operator.
"""


class SecureTerms(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=lambda name: name.replace("_", "-"))

    required: bool = False
    least_contributors: int = Field(default=LEAST_SITES, ge=LEAST_SITES, le=MOST_SITES)
    peers: list[str] = []
    """Every site's public key, in the order of their numbers, with this site's own."""

    def node_config(self, site: int, key: ec.EllipticCurvePrivateKey, path: Path) -> UserConfig:
        """Check the keys against the site's own, which lies at `path`, and return the terms."""
        if not (self.peers or self.required):
            return {}
        peers = [
            parse_public_key(text, f"peer {number} in site.toml").public
            for number, text in enumerate(self.peers)
        ]
        if peers[site : site + 1] != [openssh(key.public_key())]:
            raise InputError(
                f"peer {site} in site.toml must be the public half of this site's {path}; put the "
                f"right key in this folder, or mend the list, which counts from 0"
            )
        if len(set(peers)) < len(peers):
            raise InputError("two peers in site.toml have the same key; each site needs its own")
        return {
            "signing-key": str(path.absolute()),
            "peers": b"".join(peers).decode(),
            "least-contributors": self.least_contributors,
        }


def secure_terms_text(public_keys: Iterable[bytes], *, required: bool) -> str:
    terms = SecureTerms(required=required, peers=[key.decode().strip() for key in public_keys])
    return _HEADING + tomli_w.dumps({"secure-aggregation": terms.model_dump(by_alias=True)})
