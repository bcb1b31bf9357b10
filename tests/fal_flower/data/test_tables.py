"""A table as people save it is the clean table, or is refused with the cause."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fal_flower
from fal_flower.config.parse import load
from fal_flower.data.facts import combine, facts_of
from fal_flower.data.shards import make_shards
from fal_flower.support.errors import InputError
from tests.fal_flower.data.test_layouts import told
from tests.helpers import first_client, outcome


def shards_of(text, **keys):
    Path("t.csv").write_bytes(text.encode())
    config = load(None, {"dataset": "t.csv", "rho": 0.1, "clients": 1} | keys)
    shards = make_shards(config)
    return shards, combine(facts_of(shards), config)


def saved(table, **options):
    return table.to_csv(index=False, **options)


SPREADSHEETS = {
    "decimal commas": lambda t: saved(t, sep=";", decimal=","),
    "tabs": lambda t: saved(t, sep="\t"),
    "a mark and CRLF": lambda t: "\ufeff" + saved(t, lineterminator="\r\n"),
    "capitals": lambda t: saved(t.rename(columns=str.upper)),
    "empty rows": lambda t: saved(t).replace("\n", "\n,,,,,\n\n", 9),
    "a title": lambda t: "Payments, 2025\n\n" + saved(t),
    "a padded title": lambda t: "Payments;;;;;\n;;;;;\n" + saved(t, sep=";", decimal=","),
    "quotes": lambda t: saved(t, decimal=",", quoting=1),
    "thousands": lambda t: saved(t.assign(amount=t.amount.map("{:,}".format))),
    "an index": lambda t: t.to_csv(),
    "a last separator": lambda t: saved(t).replace("\n", ",\n"),
}


@pytest.mark.parametrize("save", SPREADSHEETS)
def test_a_file_as_a_spreadsheet_saves_it(payments, save):
    expected = shards_of(saved(payments))[0][0].fingerprint
    assert shards_of(SPREADSHEETS[save](payments))[0][0].fingerprint == expected


def test_a_messy_file_and_parquet_give_the_clean_files_model(payments, train):
    payments.to_csv("clean.csv", index=False)
    payments.to_parquet("t.parquet")
    Path("messy.csv").write_text(SPREADSHEETS["a padded title"](payments.rename(columns=str.title)))
    folder = train(dataset="clean.csv")
    assert json.loads((folder / "run.json").read_text())["resolved"]["model"] == "mlp"
    assert outcome(train(dataset="messy.csv")) == outcome(folder)
    assert outcome(train(dataset="t.parquet")) == outcome(folder)


def test_rows_become_inputs_as_worked_by_hand():
    (shard,), data = shards_of(
        "id,size,colour,same,split,label\n"
        + "".join(
            f"1{n},10,red,7,train,a\n2{n},30,blue,7,train,b\n3{n},,red,7,train,a\n" for n in "123"
        )
        + "4,15,green,7,test,a\n5,99,blue,8,test,b\n6,NA,red,7,test,b\n"
    )
    rows = [[0, 0, 0, 1], [1, 0, 1, 0], [0, 1, 0, 1]]
    assert data.input.encode(shard.train).values.tolist() == 3 * rows
    values, clipped, unseen = data.input.encode(shard.test)
    assert values.tolist() == [[0.25, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]]
    assert (clipped, unseen, data.input.movable) == (1, 1, [0])
    assert "Left out: id (ids), same (constant)" in told("t.csv")[1]


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (lambda t: t.astype({"age": str}).replace({"age": {"20": "2O"}}), {}, r"row \d+ .*'2O'"),
        (lambda t: t.assign(amount=t.amount.map("${}".format)), {}, "not plain numbers"),
        (lambda t: t[["label"]].assign(n=[f"{i},500" for i in t.age]), {}, "comma may be"),
        (lambda t: t.rename(columns={"label": "kind"}), {}, "set label-column"),
        (lambda t: t.rename(columns={"age": "Amount"}), {}, "two columns called"),
        (lambda t: t, {"label-column": "amount"}, "quantities"),
        (lambda t: t, {"drop-columns": "amuont"}, "did you mean amount"),
        (lambda t: t, {"fixed-columns": "aeg"}, "did you mean age"),
        (lambda t: t, {"fixed-columns": "age,amount,hour"}, "can change no column"),
        (lambda t: t, {"augment": "flip"}, "for images"),
        (lambda t: t, {"partition": "natural"}, "set site-column"),
    ],
)
def test_what_is_ambiguous_is_refused(payments, change, keys, message):
    with pytest.raises(InputError, match=message):
        shards_of(saved(change(payments)), **keys)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("readers.tables.sheet.MAX_ROWS", "over 2 rows"),
        ("readers.tables.sheet.MAX_COLUMNS", "the limit is 2"),
        ("columns.MAX_CATEGORIES", "over 2 different texts"),
    ],
)
def test_limits(payments, monkeypatch, limit, message):
    monkeypatch.setattr(f"fal_flower.data.{limit}", 2)
    with pytest.raises(InputError, match=message):
        shards_of(saved(payments))


def test_sites_agree_on_columns_that_each_holds_part_of():
    Path("data").mkdir()
    Path("data/a.csv").write_text(
        "n,c,split,label\n" + 3 * "0,x,train,p\n4,x,train,q\n" + "1,x,test,q\n"
    )
    Path("data/b.csv").write_text("label;C;N;split\n" + 3 * "p;y;8;train\n" + "p;y;2,5;test\n")
    config = load(None, {"dataset": "data", "rho": 0.1, "partition": "natural"})
    shards = make_shards(config)
    found = combine(facts_of(shards), config).input
    assert [found.encode(shard.train).values.tolist() for shard in shards] == [
        3 * [[0, 1, 0], [0.5, 1, 0]],
        3 * [[1, 0, 1]],
    ]


@pytest.mark.parametrize(
    "keys", [{}, {"norm": "l2"}, {"norm": "l1"}, {"attack": "n-fgsm"}, {"objective": "trades"}]
)
def test_no_attack_moves_a_category_or_a_fixed_column(payments, keys, monkeypatch):
    # On a GPU it sizes the batches with made-up rows, which the hook would take for an attack's.
    monkeypatch.setattr("clients.evaluation.batch_growth", lambda *_: 1)
    keys = keys | {"fixed-columns": "Age"}
    (shard,), data = shards_of(saved(payments), **keys)
    config = load(None, {"dataset": "t.csv", "rho": 0.1, "local-epochs": 1} | keys)
    client, seen = first_client(config, shard, data), []
    client.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    for work in (client.fit, client.evaluate):
        work(client.get_parameters({}), {"server-round": 1})
    clean = np.concatenate([data.input.encode(part).values for part in (shard.train, shard.test)])
    known = [set(column) for column in clean.T.tolist()]
    moved = [place for place, own in enumerate(torch.cat(seen).T) if {*own.tolist()} - known[place]]
    assert moved == data.input.movable == [0, 2]


def test_a_column_with_a_quote_in_its_heading_is_only_text():
    table = pd.DataFrame({"a'); DROP TABLE t; --": range(0, 30, 3), "label": list("xy") * 5})
    assert shards_of(saved(table))[1].input.columns[0].name == table.columns[0]


def test_keys_say_what_a_column_is(payments):
    keys = {"category-columns": "age", "drop-columns": "hour", "label-column": "online"}
    _, data = shards_of(saved(payments), **keys, partition="natural", site_column="bank")
    assert [(column.name, column.kind) for column in data.input.columns] == [
        ("amount", "number"),
        ("age", "category"),
        ("label", "category"),
    ]
    assert (data.classes, data.sites) == (["False", "True"], ["east", "north", "south"])


def test_r_row_names_and_gzipped_parquet_give_the_clean_files_data(payments):
    def fingerprint(path):
        return make_shards(load(None, {"dataset": path, "rho": 0.1, "clients": 1}))[0].fingerprint

    payments.to_csv("clean.csv", index=False)
    named = payments.set_axis(payments.index + 1)
    named.to_csv("r.tsv", sep="\t", index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    named.to_csv("r.txt", sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    payments.to_parquet("inner.parquet.gz", compression="gzip")
    Path("outer.parquet.gz").write_bytes(gzip.compress(payments.to_parquet()))
    for path in ("r.tsv", "r.txt", "inner.parquet.gz", "outer.parquet.gz"):
        assert fingerprint(path) == fingerprint("clean.csv"), path


def test_a_last_column_without_a_heading_is_not_taken_for_row_names():
    with pytest.raises(InputError, match="lies under no heading"):
        shards_of("id,x,label\n" + "".join(f"{n},{n / 7},{n % 2},{n % 3}\n" for n in range(20)))


def test_a_dataframes_bins_and_mixed_columns_keep_their_values(train):
    dose = pd.Series([1 + n % 8 for n in range(5000)], dtype=object)
    dose[3] = 99.6
    rows = pd.DataFrame({"dose": dose, "band": pd.cut(np.arange(5000) % 90, [-1, 40, 90])})
    rows["label"] = rows.index % 2
    run = fal_flower.open_run(train(dataset={"train": rows, "test": rows[-20:]}, local_steps=1))
    dose, band = json.loads((run.path / "run.json").read_text())["input"]["columns"]
    assert (dose["high"], band["categories"]) == (100, ["(-1, 40]", "(40, 90]"])
    assert len(run.predict(rows[:5])) == 5
