"""On a real card, without Ray: one config gives the same bytes."""

import pytest

from tests.helpers import STATEFUL, outcome


@pytest.mark.parametrize("keys", [{}, {"precision": "bf16"}, {"model": "resnet18"} | STATEFUL])
def test_a_resumed_run_equals_an_unbroken_one(train, device, keys):
    keys = keys | {"device": device, "augment": "crop-flip"}
    resumed = train(**keys, rounds=4, out=train(**keys))
    assert outcome(resumed) == outcome(train(**keys, rounds=4))
