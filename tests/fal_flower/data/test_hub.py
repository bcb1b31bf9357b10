"""The hub's client reads a local folder as it does a downloaded repository."""

import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fal_flower.config.parse import load
from fal_flower.data.facts import combine, facts_of
from fal_flower.data.shards import make_shards
from fal_flower.support.errors import InputError
from tests.fal_flower.data.test_readers import X, Y, archive, prepared


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    datasets = pytest.importorskip("datasets")

    def write(names=3, **labels):
        kinds = datasets.Features(
            img=datasets.Image(),
            label=datasets.ClassLabel(**{"num_classes" if names == 3 else "names": names}),
            writer_id=datasets.Value("string"),
        )
        for split, y in labels.items():
            rows = {"img": list(map(Image.fromarray, X)), "label": y, "writer_id": list("pq") * 3}
            datasets.Dataset.from_dict(rows, kinds).to_parquet(f"repository/{split}.parquet")
        return f"hf:{Path('repository').absolute()}"

    return write


def test_it_equals_the_archive_and_needs_no_telemetry(publish):
    name = publish(train=Y, test=Y, validation=Y[::-1])
    data = prepared(name, group_column="none")
    assert data.fingerprint == archive().fingerprint
    assert prepared(name).train.groups.tolist() == list("pq") * 3
    assert "validation" in data.about.unread
    assert "flwr_datasets" not in sys.modules
    with pytest.raises(InputError, match="cannot load hf:"):
        prepared(name + "-nothing")


def test_validation_serves_when_the_test_split_has_no_labels(publish):
    data = prepared(publish(train=Y, test=np.full(6, -1), validation=Y[::-1]))
    assert data.test.labels.tolist() == list("221100")
    assert data.about.test_origin == "validation"
    assert "test (it has no labels)" in data.about.unread


def test_classes_keep_their_names_and_order_and_a_column_makes_sites(publish):
    name = publish(["zebra", "ant", "moth"], train=Y, test=Y)
    config = load(None, {"dataset": name, "rho": 0.1, "partition": "natural"})
    with pytest.raises(InputError, match="set site-column"):
        make_shards(config)
    shards = make_shards(config.model_copy(update={"site_column": "writer_id"}))
    data = combine(facts_of(shards), config)
    assert (data.classes, data.sites) == (["zebra", "ant", "moth"], ["p", "q"])


def test_images_that_lie_in_a_zip(publish):
    name = publish()
    Path("repository").mkdir()
    for split in ("train", "test"):
        with zipfile.ZipFile(f"repository/{split}.zip", "w") as file:
            listing = "".join(f"{row}.png,{label}\n" for row, label in enumerate(Y))
            file.writestr("metadata.csv", "file_name,label\n" + listing)
            for row, picture in enumerate(X):
                with file.open(f"{row}.png", "w") as member:
                    Image.fromarray(picture).save(member, "PNG")
    assert prepared(name).fingerprint == archive().fingerprint


def test_a_class_label_feature_is_a_category(publish):
    import datasets

    kinds = datasets.Features(
        x=datasets.Value("float32"),
        ward=datasets.ClassLabel(names=["7", "east", "9"]),
        label=datasets.ClassLabel(num_classes=2),
    )
    rows = {"x": [0.5, 0.1] * 15, "ward": [0, 1, 2] * 10, "label": [0, 1] * 15}
    datasets.Dataset.from_dict(rows, kinds).to_parquet("rows/train.parquet")
    config = load(None, {"dataset": f"hf:{Path('rows').absolute()}", "rho": 0.1, "clients": 1})
    found = combine(facts_of(make_shards(config)), config).input
    assert (found.columns[1].categories, found.movable) == (("7", "9", "east"), [0])
