"""The examples that an audit attacks."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clients.seeds import stream
from fal_flower.data import sources
from fal_flower.data.arrays import resized
from fal_flower.data.images import Images, Source, Splits
from fal_flower.data.shards import make_shards, take_validation
from fal_flower.runs.manifest import Manifest
from fal_flower.support.errors import InputError
from fal_flower.support.wording import listed


class Evidence(NamedTuple):
    images: Images
    clients: NDArray[np.int64] | None
    """Each image's client, where the data is the run's own."""


def gather(manifest: Manifest, data: str | None, split: str, most: int) -> Evidence:
    """Take the run's own held-out examples or, from other `data`, its test set or else all."""
    config = manifest.config
    if split not in ("test", "validation"):
        raise InputError(f"--split is test or validation, not {split}")
    if split == "validation" and not config.validation_share:
        raise InputError("this run has no validation split; it needs validation-share above 0")
    try:
        source = sources.read(data or config.dataset, config.image_size)
    except InputError as error:
        if data is None:
            error.add_note("That is the run's data. To audit on another copy, give --data PATH.")
        raise
    if shards := _recognise(manifest, source, data or config.dataset):
        parts = [
            shard.test if split == "test" else take_validation(shard, config, client)[1]
            for client, shard in shards.items()
        ]
        held_out = [part for part in parts if part is not None]
        images = Images(
            np.concatenate([part.pixels for part in held_out]),
            np.concatenate([part.labels for part in held_out]),
        )
        clients = np.repeat(list(shards), [len(part) for part in held_out])
    elif data is None or split != "test":
        raise InputError(
            f"{data or config.dataset} does not match this run's data fingerprints. To audit on "
            f"the test images of other data, such as a site's own, give --data PATH"
        )
    else:
        images, clients = _foreign(manifest, source, data), None
    if 0 < most < len(images):
        rows = np.sort(stream(config.seed, "audit").permutation(len(images))[:most])
        return Evidence(images[rows], None if clients is None else clients[rows])
    return Evidence(images, clients)


def _recognise(manifest: Manifest, source: Source, name: str) -> dict[int, Splits]:
    """Return the clients whose data this is: all of them, one site, or none."""
    config = manifest.config
    with suppress(InputError):
        shards = make_shards(config, source)
        if [shard.fingerprint for shard in shards] == manifest.fingerprints:
            return dict(enumerate(shards))
    with suppress(InputError):
        site = sources.prepare(source, name, seed=config.seed, image_size=config.image_size)
        if site.fingerprint in manifest.fingerprints:
            return {manifest.fingerprints.index(site.fingerprint): site}
    return {}


def _foreign(manifest: Manifest, source: Source, name: str) -> Images:
    found = source.test or source.train
    images = Images(resized(found.pixels, manifest.config.image_size), found.labels)
    if images.shape != manifest.image_shape:
        raise InputError(
            f"{name} has images of shape {images.shape}, and the model takes {manifest.image_shape}"
        )
    if unknown := sorted(images.counts().keys() - set(manifest.labels)):
        raise InputError(
            f"{name} has {listed('label', unknown)}, and the model knows only "
            f"{listed('label', manifest.labels)}"
        )
    return images
