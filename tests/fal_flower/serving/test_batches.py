"""`predict` holds a batch at a time, and the batches change no answer."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fal_flower
from fal_flower.cli.main import main
from fal_flower.serving import predict, preparation


def same_in_small_batches(run, *sources):
    expected = run.predict(*sources, probabilities=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preparation, "_BATCH_ROWS", 7)
        batches = list(run.predict_batches(*sources, probabilities=True))
    assert max(map(len, batches)) <= 7 < len(expected)
    pd.testing.assert_frame_equal(predict.as_one_table(batches), expected, atol=1e-6)


def test_rows_in_batches(train, payments, capsys):
    run, rows = fal_flower.open_run(train(dataset=payments)), payments[:40].astype(object)
    rows.iloc[5:15], rows.loc[[2, 30], "bank"] = None, "west"
    rows.to_csv("rows.csv", sep=";", index=False)
    payments.astype({"bank": "category"}).to_parquet("rows.parquet")
    capsys.readouterr()
    same_in_small_batches(run, "rows.csv")
    assert capsys.readouterr().err.count("training never had: 2") == 2
    same_in_small_batches(run, rows, "rows.parquet")


def test_images_and_signals_in_batches(trained, train, digit_arrays):
    same_in_small_batches(fal_flower.open_run(trained), digit_arrays[0][:20] / 255)
    x = np.random.default_rng(0).random((20, 16))
    run = fal_flower.open_run(
        train(dataset=(x, [0, 1] * 10), input_kind="signal", model="mlp", clients=1)
    )
    Path("beats").mkdir()
    for number, beat in enumerate(x):
        np.save(f"beats/{number}.npy", beat)
    np.savez("x.npz", x=x)
    same_in_small_batches(run, x, "beats", "x.npz", pd.DataFrame(x))


def test_a_late_bad_cell_is_named_and_nothing_is_printed(train, payments, monkeypatch, capsys):
    folder, rows = train(dataset=payments), payments.astype(object)
    monkeypatch.setattr(preparation, "_BATCH_ROWS", 7)
    rows.loc[99, "age"] = "old"
    rows.to_csv("rows.csv", index=False)
    with pytest.raises(SystemExit, match="2"):
        main(["predict", str(folder), "rows.csv"])
    printed = capsys.readouterr()
    assert (
        "row 101 of rows.csv (row 100 below the header), the cell of column age ('old')"
        in printed.err
    )
    assert not printed.out


def test_a_long_table_needs_no_more_memory_than_a_short_one(train, payments):
    run, peaks = fal_flower.open_run(train(dataset=payments)), []
    for copies in (250, 1500):
        pd.concat([payments] * copies).to_parquet("rows.parquet")
        tracemalloc.start()
        assert sum(map(len, run.predict_batches("rows.parquet"))) == 200 * copies
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("empty", [np.empty, torch.empty])
def test_a_lack_of_memory_is_explained(trained, digit_arrays, monkeypatch, empty):
    monkeypatch.setattr(predict, "_answers", lambda *_: empty(2**58))
    with pytest.raises(fal_flower.RunError, match="ran out of memory"):
        fal_flower.open_run(trained).predict(digit_arrays[0][:2])
