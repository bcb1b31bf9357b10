"""A site's half of the protocol. It takes nothing from the server on trust."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from strategies.arrays import Arrays
from strategies.secure import primitives
from strategies.secure.encoding import quantised
from strategies.secure.limits import LEAST_SITES, fault_in
from strategies.secure.protocol import Advert, Roster


class RefusalError(ValueError):
    """The server has asked for what could reveal a single update."""


@dataclass(frozen=True)
class Identity:
    """What a site knows without the server: its signing key, and every site's public one."""

    site: int
    key: ec.EllipticCurvePrivateKey
    peers: Sequence[ec.EllipticCurvePublicKey]
    least: int = LEAST_SITES
    """The fewest contributors to a sum that it will be in."""

    def check_signature(self, peer: int, statement: str, signature: str, what: str) -> None:
        known = 0 <= peer < len(self.peers)
        if not (known and primitives.is_signed(self.peers[peer], statement, signature)):
            raise RefusalError(f"site {peer} has not signed {what}")


class Attempt(BaseModel):
    """A site's secrets in one attempt at a round. Call each step once, and in this order."""

    instruction: str
    equal_weights: bool
    """Whether the update holds a second sum, which unequal weights would set against the first."""
    cipher_seed: str = Field(default_factory=primitives.new_seed, repr=False)
    pair_seed: str = Field(default_factory=primitives.new_seed, repr=False)
    own_seed: str = Field(default_factory=primitives.new_seed, repr=False)
    roster: Roster = Roster(adverts={}, weights={})
    shares: dict[int, list[str]] = Field(default={}, repr=False)
    """For each site that has shared, our share of its pair seed and of its own seed."""
    contributors: list[int] = []

    def advertise(self, me: Identity) -> Advert:
        advert = self._advert()
        advert.signature = primitives.sign(me.key, advert.statement(me.site))
        return advert

    def share(self, me: Identity, roster: Roster) -> dict[int, str]:
        """Return each peer's shares, encrypted under a key that depends on the whole roster."""
        if roster.weights.keys() != roster.adverts.keys():
            raise RefusalError("the weights are not those of the roster's sites")
        self.roster = roster
        self._check_sum(me, roster.sites, among=roster.sites)
        for peer, advert in roster.adverts.items():
            me.check_signature(peer, advert.statement(peer), advert.signature, "these keys")
            if advert.instruction != self.instruction:
                raise RefusalError(f"site {peer} was sent another model, round or config")
        if roster.adverts[me.site].statement(me.site) != self._advert().statement(me.site):
            raise RefusalError("the roster has this site's keys from another attempt")
        keys = {key for a in roster.adverts.values() for key in (a.cipher_key, a.mask_key)}
        if len(keys) < 2 * len(roster.sites):
            raise RefusalError("two of the roster's keys are the same")
        pair, own = (
            primitives.split(seed, roster.threshold, len(roster.sites))
            for seed in (self.pair_seed, self.own_seed)
        )
        shares = {site: [pair[place], own[place]] for place, site in enumerate(roster.sites)}
        self.shares = {me.site: shares.pop(me.site)}
        return {
            peer: primitives.encrypt(self._cipher(peer, f"{me.site} to {peer}"), " ".join(both))
            for peer, both in shares.items()
        }

    def mask(self, me: Identity, inbox: dict[int, str], update: Arrays) -> dict[str, NDArray[Any]]:
        """Return the weighted update, masked against each peer whose shares are in the `inbox`."""
        self._check_sum(me, [me.site, *inbox], among=self.roster.sites)
        for peer, encrypted in inbox.items():
            try:
                key = self._cipher(peer, f"{peer} to {me.site}")
                self.shares[peer] = primitives.decrypt(key, encrypted).split()
            except (InvalidTag, ValueError):
                raise RefusalError(
                    f"site {peer} was sent another roster or other weights, or its shares were "
                    f"altered"
                ) from None
        vectors = quantised(update, self.roster.weights[me.site])
        self.roster.add_own_mask(vectors, self.own_seed, 1)
        self.roster.add_pair_masks(vectors, me.site, self.pair_seed, inbox)
        return vectors

    def confirm(self, me: Identity, contributors: list[int]) -> str:
        """Sign one list of contributors, and never another."""
        self._check_sum(me, contributors, among=self.shares)
        self.contributors = sorted(contributors)
        return primitives.sign(me.key, self._confirmation())

    def unmask(self, me: Identity, signatures: dict[int, str]) -> dict[int, str]:
        """Return a share of each contributor's own seed, and of each other site's pair seed."""
        if len(signatures.keys() & self.contributors) < (needed := self.roster.threshold):
            raise RefusalError(f"fewer than {needed} contributors have signed the list of them")
        for peer, signature in signatures.items():
            me.check_signature(peer, self._confirmation(), signature, "this list of contributors")
        return {
            site: own if site in self.contributors else pair
            for site, (pair, own) in self.shares.items()
        }

    def _check_sum(self, me: Identity, sites: list[int], among: Collection[int]) -> None:
        if len(set(sites)) < len(sites) or me.site not in sites or not set(sites) <= set(among):
            raise RefusalError("the sites named lack this one, repeat one, or include a stranger")
        if len(sites) < (needed := max(self.roster.threshold, me.least)):
            raise RefusalError(f"{len(sites)} contributors are too few, and it needs {needed}")
        weights = [self.roster.weights[site] for site in sites]
        if fault := fault_in(weights, me.least):
            raise RefusalError(fault)
        if self.equal_weights and len(set(weights)) > 1:
            raise RefusalError("a correction's state may be summed only with equal weights")

    def _advert(self) -> Advert:
        cipher_key, mask_key = map(primitives.public_key, (self.cipher_seed, self.pair_seed))
        return Advert(instruction=self.instruction, cipher_key=cipher_key, mask_key=mask_key)

    def _cipher(self, peer: int, way: str) -> bytes:
        theirs = self.roster.adverts[peer].cipher_key
        return primitives.agree(self.cipher_seed, theirs, f"shares {way} {self.roster.digest}")

    def _confirmation(self) -> str:
        return f"contributors {self.roster.digest} {sorted(self.shares)} {self.contributors}"
