import numpy as np
import pytest

from strategies.arrays import weighted_mean
from strategies.secure.encoding import EncodingError, Layout, quantised
from strategies.secure.limits import MOST_SITES
from strategies.secure.primitives import add_mask

START = {
    "w": np.float32([[1, -2], [0, 3]]),
    "running_var": np.float32([1e4, 0]),
    "count": np.array(7),
    "flags": np.array([True, False]),
}
LAYOUT = Layout(START, {}, ["w"])


def secure_mean(models, weights):
    total = LAYOUT.zeros()
    for model, weight in zip(models, weights, strict=True):
        for name, vector in quantised(LAYOUT.flatten(model, {}), weight).items():
            total[name] += vector
    return LAYOUT.mean(total, sum(weights))[0]


@pytest.mark.parametrize("sites", [3, 6, 10, MOST_SITES])
@pytest.mark.parametrize("total", [1, 0.1])
def test_the_mean_is_the_plain_one_in_every_dtype(sites, total):
    rng = np.random.default_rng(0)
    models = [
        {
            "w": START["w"] + rng.normal(size=(2, 2)).astype(np.float32),
            "running_var": np.float32([rng.uniform(0, 300), 0]),
            "count": np.array(1_000_000 + site % 2),  # a half, for an even number of sites
            "flags": np.array([site == 0, site > 0]),
        }
        for site in range(sites)
    ]
    found = secure_mean(models, [total / sites] * sites)
    for name, expected in weighted_mean(models, [1 / sites] * sites).items():
        assert (found[name].dtype, found[name].shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(found[name] * 1.0, expected * 1.0, atol=1e-4, rtol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_updates_do_not_wrap_and_larger_ones_are_refused(sign):
    largest = START | {"w": START["w"] + sign * 127, "count": START["count"] + sign * 2 * 10**9}
    found = secure_mean([largest] * MOST_SITES, [1 / MOST_SITES] * MOST_SITES)
    assert (found["w"].tolist(), found["count"]) == (largest["w"].tolist(), largest["count"])
    for name in ("w", "count"):
        with pytest.raises(EncodingError, match=f"{name} moved by more than"):
            LAYOUT.flatten(largest | {name: largest[name] + sign}, {})


def test_every_value_of_a_long_update_is_rounded():
    steps = np.arange(50_000)
    update = {"parameters": np.float32(steps / 2**23), "buffers": np.ones(1)}
    assert quantised(update, 0.5)["parameters"].tolist() == steps.tolist()


def test_a_mask_is_the_aes_ctr_stream_and_never_repeats():
    vectors = [np.zeros(100_000, np.uint64), np.zeros(100_000, np.uint64)]
    add_mask(vectors, bytes(32), 1)
    assert vectors[0][:2].tobytes().hex() == "dc95c078a2408989ad48a21492842087"  # AES-256 of 0
    assert len(np.unique(vectors)) == 200_000
