"""The user is told what reading changed, and what in the data may mislead."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fal_flower.config.parse import load
from fal_flower.data import sources
from fal_flower.data.facts import combine, facts_of
from fal_flower.data.shards import site_shard
from fal_flower.data.summary import summary
from fal_flower.support.errors import InputError
from tests.fal_flower.data.picture_files import png, tiff
from tests.fal_flower.data.test_decoding import exif, saved
from tests.fal_flower.data.test_layouts import told
from tests.fal_flower.data.test_readers import put

RNG = np.random.default_rng
RGB = RNG(0).integers(256, size=(40, 8, 8, 3))
GREY, Y = RGB[..., :1], np.arange(40) % 2


def write(folder, contents):
    for number, content in enumerate(contents):
        path = Path(f"data/{folder}/{number % 2}/{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def told_by_server(*paths):
    config = load(None, {"dataset": "data", "rho": 0.1, "partition": "natural"})
    sites = facts_of([site_shard(path, config) for path in paths])
    return "\n".join(event.text for event in summary(sites, combine(sites, config), config))


@pytest.mark.parametrize(
    ("encode", "change"),
    [
        (lambda x: png(x * 257, 16), "reduced to 8 bits a channel"),
        (lambda x: tiff(x[..., :1] / 255, "<f4"), "reduced to 8 bits a channel"),
        (lambda x: png(x[..., [0, 1, 2, 0]], 8), "laid over white, where transparent"),
        (lambda x: png(x[..., [0, 0, 0]], 8), "read as grey, since their three channels are equal"),
        (lambda x: saved(x, "TIFF", "CMYK"), "converted from CMYK to RGB"),
        (lambda x: saved(x, "PNG", exif=exif(3)), "turned as their EXIF tag says"),
        (lambda x: tiff(x[..., [0, 1, 2, 0]], "u1", tags={338: [0]}), "stripped of their extra"),
    ],
)
def test_each_change_to_an_image_is_counted(encode, change):
    write("", map(encode, RGB))
    assert f"\nImages changed in reading: 40 {change}" in told()[1]


def test_clean_images_draw_no_remark():
    write("", (saved(x, "PNG", "RGBA") for x in RGB))
    assert told()[1].splitlines()[-1].startswith("Test set")


def test_grey_among_colour_and_resizing_are_counted():
    write("", [png(x, 8) for x in [*GREY[:3], *RGB[3:30], *RGB[30:, :6]]])
    changes = "10 stretched to 8 x 8; 3 repeated from grey to three channels"
    assert f"reading: {changes}" in told(image_size=8)[1]
    np.savez("a.npz", x=RGB, y=Y)
    assert "reading: 40 resized to 6 x 6" in told("a.npz", image_size=6)[1]


def test_image_size_joins_sites_whose_arrays_differ_in_size():
    Path("data").mkdir()
    np.savez("data/a.npz", x=RGB[:30], y=Y[:30])
    np.savez("data/b.npz", x=RGB[30:, :6, :6], y=Y[30:])
    assert "reading: 10 resized to 8 x 8" in told(partition="natural", image_size=8)[1]


def test_the_image_of_an_unusual_size_is_named_though_it_is_the_first():
    for number, x in enumerate(np.uint8(RGB[:4])):
        put(f"data/a/{number}.png", Image.fromarray(x if number else x[:5]))
    with pytest.raises(InputError, match=r"/0\.png is 8 x 5, but .* like most, is 8"):
        told()


def test_twelve_bits_of_colour_in_sixteen():
    write("", (png(np.rint(x * 4095 / 255), 16) for x in RGB))
    assert "of their type's white" in told()[1]
    text = told(pixel_max=4095)[1]
    assert "values within 0 to 1\n" in text
    assert "pixel-max" not in text


@pytest.mark.parametrize("keys", [{"partition": "natural"}, {"folders": "sites"}])
@pytest.mark.parametrize("white", [4095, 16383])
def test_one_dark_site_is_named(keys, white):
    write("full", (png(x * 257, 16) for x in GREY[:20]))
    write("short", (png(x * white // 255, 16) for x in GREY[20:]))
    text = told(**keys)[1]
    assert "of white in the training data of site short, and 100% elsewhere" in text
    assert re.search(r"folders \S+/short/0, \S+/short/1 reach only", text)


def test_dark_or_flat_arrays_are_named():
    np.savez("a.npz", x_train=RGB[:30], y_train=Y[:30], x_test=RGB[30:] // 16, y_test=Y[30:])
    assert "5.9% of white in the test data" in told("a.npz")[1]
    x = np.concatenate([RGB[:20], 255 - RGB[20:] // 16])
    np.savez("a.npz", x=x, y=Y, site=np.repeat(["n", "s"], 20))
    assert "to white in the training data of site s," in told("a.npz", partition="natural")[1]


def test_a_server_compares_its_sites_brightness():
    np.savez("n.npz", x=RGB[:20], y=Y[:20])
    np.savez("s.npz", x=RGB[20:] // 5, y=Y[20:])
    assert "20.0% of white in the data of site s" in told_by_server("n.npz", "s.npz")


@pytest.mark.parametrize("odd", "abc")
def test_a_site_with_other_units_an_empty_column_or_one_class(odd):
    table = pd.DataFrame(RNG(0).uniform(1.5, 2, (120, 2)), columns=["height", "dose"])
    table = table.assign(label=np.tile(Y, 3), site=np.repeat(list("abc"), 40))
    table.to_csv("a.csv", index=False)
    assert "site" not in told("a.csv", partition="natural")[1].partition("Test set")[2]
    table.loc[table.site == odd, "height"] *= 100
    table.loc[table.site == odd, ["dose", "label"]] = np.nan, 0
    table.to_csv("a.csv", index=False)
    text = told("a.csv", partition="natural")[1]
    assert f"range of the other sites: height at site {odd}." in text
    assert f"wholly empty: dose at site {odd}." in text
    assert f"90% of the training data at site {odd}," in text


@pytest.mark.parametrize("clients", [1, 4])
def test_test_images_that_repeat_training_images(clients):
    np.savez("a.npz", x_train=RGB[:30], y_train=Y[:30], x_test=RGB[27:] / 255, y_test=Y[27:])
    text = told("a.npz", clients=clients, partition="iid")[1]
    assert text.count("3 of 13 test examples are also training examples.") == 1


def test_test_images_that_another_site_trains_on():
    Path("data").mkdir()
    np.savez("data/n.npz", x_train=RGB[:10], y_train=Y[:10], x_test=RGB[10:20], y_test=Y[:10])
    np.savez("data/s.npz", x_train=RGB[20:30], y_train=Y[:10], x_test=RGB[:10], y_test=Y[:10])
    assert (
        "10 of 20 test examples are also training examples, at site s"
        in (told(partition="natural")[1])
    )
    np.savez("own.npz", x_train=RGB, y_train=Y, x_test=RGB[:2], y_test=Y[:2])
    assert "2 of 2 test examples" in told_by_server("own.npz")


@pytest.mark.parametrize(("columns", "values"), [(2, 3), (4, 6), (12, 2), (3, 20)])
def test_rows_that_repeat_by_nature_draw_no_warning(columns, values):
    table = pd.DataFrame(RNG(0).integers(values, size=(1000, columns))).add_prefix("c")
    table.assign(label=table.c0 % 2).to_csv("a.csv", index=False)
    assert "also training" not in told("a.csv")[1]


def test_rows_that_were_copied(payments):
    pd.concat([payments] * 3).to_csv("a.csv", index=False)
    assert "of 120 test examples are also training" in told("a.csv")[1]
    flags = pd.DataFrame(RNG(0).integers(2, size=(200, 12))).add_prefix("c")
    flags = flags.assign(label=flags.c0, split="train")
    pd.concat([flags, flags[:50].assign(split="test")]).to_csv("a.csv", index=False)
    assert "50 of 50 test examples are also training" in told("a.csv")[1]


def test_a_column_that_gives_the_class_away_draws_a_warning(payments):
    def warnings(rows):
        rows.to_csv("rows.csv", index=False)
        return sources.read("rows.csv", load()).about.warnings

    assert warnings(payments) == ()
    grade = np.where(payments.label == "fraud", 1 + payments.index % 4, 0)
    (told,) = warnings(payments.assign(grade=grade))
    assert "one column alone: grade. " in told


def test_a_named_site_column_that_makes_no_clients_is_pointed_out(payments):
    payments.to_csv("rows.csv", index=False)
    keys = {"site-column": "bank", "partition": "iid"}
    assert "partition=iid pools the sites in bank" in told("rows.csv", **keys)[1]
    assert "pools" not in told("rows.csv", **keys | {"partition": "natural"})[1]
    assert "pools" not in told("rows.csv", partition="iid")[1]
