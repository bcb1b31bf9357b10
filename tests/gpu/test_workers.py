"""On a real card, with Ray: workers that share it give the bytes of one process."""

import pytest

import fal_flower
from tests.helpers import outcome, rows


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_workers_share_a_gpu_reproducibly(train, tiny, device, precision):
    keys = {"device": device, "precision": precision, "objective": "calfat", "augment": "crop-flip"}
    shared = fal_flower.run("demo", **tiny | keys, workers=2).path
    assert {row["status"] for row in rows(shared, "clients.csv")} == {"ok"}
    assert outcome(shared) == outcome(train(**keys))
