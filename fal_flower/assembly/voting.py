"""The vote of randomized smoothing that a run and a user's options ask for."""

import math

from clients.voting import CONFIDENCE, DRAWS, Vote
from fal_flower.config.schema import Config
from fal_flower.support.errors import InputError

_MOST_DRAWS = 10**7


def vote_of(
    config: Config | None, sigma: float | None, draws: int | None, confidence: float | None
) -> Vote:
    """By default, the noise is that which the run trained with."""
    if sigma is None:
        if config is None or config.attack != "gaussian":
            raise InputError(
                "randomized smoothing needs sigma, the standard deviation of its noise. A run "
                "trained with attack=gaussian has a default sigma, and gets far better "
                "certificates"
            )
        sigma = config.noise_sigma
    draws = DRAWS if draws is None else draws
    confidence = CONFIDENCE if confidence is None else confidence
    if not isinstance(sigma, int | float) or not 1e-4 <= sigma < math.inf:
        raise InputError(f"sigma must be a number from 0.0001, not {sigma!r}")
    if not isinstance(draws, int) or not 1 <= draws <= _MOST_DRAWS:
        raise InputError(f"draws must be a whole number from 1 to {_MOST_DRAWS:,}, not {draws!r}")
    if not isinstance(confidence, float) or not 0.5 <= confidence < 1:
        raise InputError(f"confidence must be from 0.5 to below 1, not {confidence!r}")
    vote = Vote(sigma, draws, confidence)
    if not vote.radius(draws):
        raise InputError(f"with draws={draws}, the vote would always abstain; raise it")
    return vote
