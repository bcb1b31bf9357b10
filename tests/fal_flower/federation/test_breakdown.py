import numpy as np
import pandas as pd
import pytest

import fal_flower
from fal_flower.assembly.client import to_examples
from fal_flower.data.shards import make_shards
from fal_flower.runs.manifest import read_manifest


def test_the_figures_by_site_and_class_are_the_models_own(trained):
    manifest, model = read_manifest(trained), fal_flower.load_model(trained)
    results = []
    for client, shard in enumerate(make_shards(manifest.config)):
        x, y = to_examples(shard.test, manifest)[:]
        right = (model(x).argmax(1) == y).numpy()
        results.append(pd.DataFrame({"site": client, "class": y.numpy(), "right": right}))
    results, last = pd.concat(results), pd.read_csv(trained / "metrics.csv").iloc[-1]
    for group, file, column, summary in (
        ("site", "sites.csv", "test_worst_site", np.min),
        ("class", "classes.csv", "test_balanced", np.mean),
    ):
        table = pd.read_csv(trained / file).query("split == 'test'")
        expected = results.groupby(group).right
        assert table.examples.tolist() == expected.size().tolist()
        assert table.clean_accuracy.tolist() == pytest.approx(expected.mean().tolist())
        assert table.robust_accuracy.sum() < table.clean_accuracy.sum()
        for kind in ("clean_accuracy", "robust_accuracy"):
            assert last[f"{column}_{kind}"] == pytest.approx(summary(table[kind]))
