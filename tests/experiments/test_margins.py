"""The script that scores a search under targeted attacks."""

import pandas as pd
import pytest

from experiments import margins
from fal_flower.runs.manifest import read_manifest

KEYS = {
    "validation-share": 0.25,
    "clients": 5,
    "shared-percent": 2,
    "model": "mlp",
    "local-epochs": 20,
    "lr": 0.1,
    "smoothing": "ssa",
}


def test_only_a_skewed_split_has_rare_images(train):
    skewed = margins.training_groups(read_manifest(train(**KEYS)))
    assert 0.04 < len(skewed["rare"]) / sum(map(len, skewed.values())) < 0.12  # four times 2%
    assert list(margins.training_groups(read_manifest(train(**KEYS, partition="iid")))) == [
        "common"
    ]


def test_with_next_to_no_radius_the_score_is_the_clean_accuracy(train):
    run = train(**KEYS | {"rho": 1e-6, "partition": "iid", "clients": 2})
    clean = pd.read_csv(run / "metrics.csv")["validation_pooled_clean_accuracy"].iloc[-1]
    assert margins.scores(run)["validation"] == pytest.approx(clean, abs=1e-4)
    assert clean > 0.5


def test_no_image_withstands_an_attack_that_may_redraw_it(train):
    run = train(**KEYS | {"rho": 0.9, "attack": "none", "partition": "iid", "clients": 2})
    assert pd.read_csv(run / "metrics.csv")["validation_clean_accuracy"].iloc[-1] > 0.5
    assert margins.scores(run) == {"validation": 0, "common": 0}
