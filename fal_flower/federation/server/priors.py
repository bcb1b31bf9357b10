"""What the server knows of the class frequencies that balanced softmax leaves out of a model."""

from collections.abc import Mapping, Sequence

from flwr.app import RecordDict

from fal_flower.config.schema import Config
from fal_flower.data.facts import DataFacts, SiteFacts
from fal_flower.federation.transport.messages import NOISY_COUNTS, site_record
from fal_flower.runs.checkpoint import Checkpoint
from fal_flower.runs.class_prior import Offsets, balanced_sites, logit_offsets


class Priors:
    """A resumed run keeps its `known` offsets, since some of its sites may be absent now."""

    def __init__(
        self, config: Config, data: DataFacts, sites: Sequence[SiteFacts], known: Offsets
    ) -> None:
        self._balanced, self._local = balanced_sites(config, data.sites), bool(config.local_layers)
        named = {s.client: s.relabelled(data).train_counts for s in sites if s.train_counts}
        counts = {c: [own.get(label, 0) for label in data.labels] for c, own in named.items()}
        if config.protects_data:  # the other sites, and an export, would get them
            counts = {}
        self._exact = known or logit_offsets(counts, self._balanced, local=self._local)

    def offsets_at(self, state: Checkpoint) -> Offsets:
        """A private site's counts are known only with noise, and once it has trained."""
        noisy = {int(client): counts for client, counts in state.noisy_counts.items()}
        return logit_offsets(noisy, self._balanced, local=self._local) or self._exact


def read_noisy_counts(replies: Mapping[int, RecordDict], classes: int) -> dict[str, list[float]]:
    found = {}
    for client, reply in replies.items():
        sent = site_record(reply).get(NOISY_COUNTS)
        if isinstance(sent, list) and len(sent) == classes:
            counts = [count for count in sent if isinstance(count, float) and abs(count) < 1e12]
            if len(counts) == classes:
                found[str(client)] = counts
    return found
