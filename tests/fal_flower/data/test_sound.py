"""The same sound gives the same answer in any WAV encoding, and another rate is refused."""

from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile

import fal_flower
from fal_flower import InputError
from fal_flower.config.parse import load
from fal_flower.data.facts import SiteFacts, combine
from fal_flower.data.shards import site_shard

KEYS = {"input_kind": "signal", "value_range": "-32768,32767", "rho": 0.002}
ENCODINGS = {
    "int16": lambda whole: whole,
    "int32": lambda whole: whole.astype(np.int32) << 16,
    "float32": lambda whole: (whole / 2**15).astype(np.float32),
    "uint8": lambda whole: (whole // 256 + 128).astype(np.uint8),
}


def sounds(encoding="int16", rate=8000):
    folder = Path(f"{encoding}-{rate}")
    for n in range(20):
        whole = 256 * (60 * np.sin(np.arange(64) * (0.2, 0.9)[n % 2] + n)).astype(np.int16)
        (folder / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        wavfile.write(folder / "ab"[n % 2] / f"{n}.wav", rate, ENCODINGS[encoding](whole))
    return str(folder)


def test_a_run_serves_any_encoding_at_its_own_rate_alone(train):
    run = fal_flower.open_run(train(dataset=sounds(), **KEYS))
    expected = run.predict(sounds()).confidence.tolist()
    for encoding in ENCODINGS:
        assert run.predict(sounds(encoding)).confidence.tolist() == expected
    audits = [run.audit(data=sounds(encoding), quick=True) for encoding in ("int32", "float32")]
    assert audits[0].fingerprint == audits[1].fingerprint
    for use in (run.predict, lambda data: run.audit(data=data)):
        with pytest.raises(InputError, match=r"0\.wav has a sample rate of 16,000 Hz.* 8,000 Hz"):
            use(sounds(rate=16000))


@pytest.mark.parametrize("other", [{"encoding": "float32"}, {"rate": 16000}])
def test_sites_must_agree(other):
    config = load(None, KEYS)
    shards = [site_shard(path, config) for path in (sounds(), sounds(**other))]
    with pytest.raises(InputError, match="one sample rate, and in one encoding"):
        combine([SiteFacts.of(shard, n) for n, shard in enumerate(shards)], config)
