"""Each way of keeping data gives the clean form, or a message that names the cause."""

import gzip
import io
import struct
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from fal_flower.data import sources
from fal_flower.support.errors import InputError

X = np.random.default_rng(0).integers(256, size=(6, 9, 12, 3), dtype=np.uint8)
Y = np.array([0, 0, 1, 1, 2, 2])
NCHW = X.transpose(0, 3, 1, 2)


def prepared(path, side=0):
    return sources.prepare(sources.read(str(path), side), "it", seed=0, image_size=side)


def archive(x=X, y=Y, side=0):
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return prepared("data.npz", side)


def put(path, picture, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(
        path, **options
    )


def idx(array):
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


def test_the_clean_form():
    data = archive()
    np.testing.assert_array_equal(data.train.pixels, NCHW, strict=True)
    assert data.train.labels.tolist() == list("001122")


@pytest.mark.parametrize("side", [0, 8])
@pytest.mark.parametrize(
    "x",
    [NCHW, X / 255, np.float32(X) / 255, np.float16(X / 255), np.int64(X), np.asfortranarray(X)],
)
def test_other_forms_of_the_images(x, side):
    assert archive(x, side=side).fingerprint == archive(side=side).fingerprint


def test_channels_may_be_absent():
    assert archive(X[..., 0]).fingerprint == archive(X[..., :1]).fingerprint


@pytest.mark.parametrize(
    "y",
    [
        Y[:, None],
        np.eye(3)[Y],
        Y + 1,
        Y * 5,
        Y - 1.0,
        np.array(list("abc"))[Y],
        (Y * 5).astype("S"),
    ],
)
def test_other_forms_of_the_labels(y):
    data = archive(y=y)
    assert data.train.indices(data.classes).tolist() == Y.tolist()


@pytest.mark.parametrize(("images", "labels"), [("{}_images", "{}_labels"), ("X_{}", "Y_{}")])
def test_other_names(images, labels):
    arrays = {n.format(s): a for s in ("train", "test") for n, a in ((images, X), (labels, Y))}
    np.savez_compressed("other.npz", val_images=X[:1], val_labels=Y[:1], **arrays)
    assert prepared("other.npz").fingerprint == archive().fingerprint


def test_a_fifth_is_held_out_when_there_is_no_test_set():
    np.savez("all.npz", x=X, y=np.arange(6))
    data = prepared("all.npz")
    assert len(data.test) == 1
    assert sorted([*data.train.labels, *data.test.labels]) == list("012345")


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X / 64 - 2, Y, "already normalised"),
        (X * 1.0, Y, "divide by"),
        (np.uint16(X) * 257, Y, "not 0 to 255"),
        (X // 128, Y, "not 0 to 255"),
        (X * np.nan, Y, "NaN"),
        (X.reshape(6, -1), Y, "reshape"),
        (X[:, :3], Y, "cannot tell the layout"),
        (X[:0], Y[:0], "no images"),
        (X, Y[:5], "6 images but"),
        (X, Y / 2, "label 0.5"),
        (X, np.ones((6, 3)), "not one-hot"),
    ],
)
def test_ambiguous_arrays(x, y, message):
    with pytest.raises(InputError, match=message):
        archive(x, y)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled():
    with pytest.raises(InputError, match="never unpickled"):
        archive(y=np.array([Trap()] * 6))
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(("count", "message"), [(10**9, "limit is 16 GiB"), (10**6, "damaged")])
def test_a_huge_header_is_refused_before_allocating(count, message):
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (count, 32, 32)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile("huge.npz", "w") as file:
        file.writestr("x.npy", header.getvalue())
        file.writestr("y.npy", header.getvalue())
    with pytest.raises(InputError, match=message):
        prepared("huge.npz")


def test_broken_archives():
    np.savez("odd.npz", pictures=X)
    np.savez("half.npz", x_train=X, y_train=Y, x_test=X)
    Path("cut.npz").write_bytes(Path("half.npz").read_bytes()[:999])
    for name, message in {
        "odd.npz": "holds pictures",
        "half.npz": "no matching array of labels",
        "cut.npz": "damaged",
        "cifar11": "did you mean cifar10",
    }.items():
        with pytest.raises(InputError, match=message):
            prepared(name)


def test_svhn_calls_zero_ten():
    for split in ("train", "test"):
        arrays = {"X": X.transpose(1, 2, 3, 0), "y": np.where(Y, Y, 10)[:, None]}
        savemat(f"{split}_32x32.mat", arrays)
    assert prepared(".").fingerprint == archive().fingerprint
    Path("test_32x32.mat").write_bytes(b"<html>")
    with pytest.raises(InputError, match=r"test_32x32\.mat is damaged"):
        prepared(".")


@pytest.mark.parametrize(
    ("ending", "pack"), [("-idx{}-ubyte.gz", gzip.compress), (".idx{}-ubyte", bytes)]
)
def test_idx_files(ending, pack):
    for split in ("train", "t10k"):
        Path(f"{split}-images{ending.format(3)}").write_bytes(pack(idx(X[..., 0])))
        Path(f"{split}-labels{ending.format(1)}").write_bytes(pack(idx(np.uint8(Y))))
    assert prepared(".").fingerprint == archive(X[..., 0]).fingerprint
    Path(f"t10k-images{ending.format(3)}").write_bytes(pack(idx(X[..., 0]))[:99])
    with pytest.raises(InputError, match=r"t10k-images.* is damaged"):
        prepared(".")


@pytest.mark.parametrize("side", [0, 8])
def test_a_messy_folder_equals_the_archive(side):
    names = np.array(["big cat", "café", "dog"])
    for split, form in (("Train", "NFC"), ("test", "NFD")):
        for row, suffix in enumerate(["png", "PNG", "bmp", "Tiff", "png", "ppm"]):
            label = unicodedata.normalize(form, names[Y[row]])
            put(f"my data/{split}/{label}/{row + 7}.{suffix}", X[row])
        for stray in (".DS_Store", "dog/Thumbs.db", "dog/._9.png", "notes.txt"):
            Path(f"my data/{split}/{stray}").write_text("stray")
        put(f"my data/{split}/.ipynb_checkpoints/a.png", X[0])
    assert prepared("my data", side).fingerprint == archive(y=names[Y], side=side).fingerprint


def test_a_class_missing_from_the_test_set_keeps_the_others_places():
    for path in ("train/0", "train/1", "train/2", "test/2"):
        put(f"{path}/a.png", X[0])
    data = prepared(".")
    assert data.test.indices(data.classes).tolist() == [2]


def test_mixed_modes_and_orientations():
    grey, exif = X[0, ..., 0], Image.Exif()
    exif[0x0112] = 6
    put("a/1.png", grey)
    put("a/2.png", np.uint16(grey) * 257)
    put("a/3.png", Image.fromarray(grey).convert("P"))
    put("a/4.png", np.rot90(grey), exif=exif)
    np.testing.assert_array_equal(sources.read(".", 0).train.pixels, [[grey]] * 4)
    put("b/1.png", Image.fromarray(X[1]).convert("RGBA"))
    put("b/2.png", Image.new("RGBA", (12, 9)))
    expected = [[grey] * 3] * 4 + [NCHW[1], np.full((3, 9, 12), 255)]
    np.testing.assert_array_equal(sources.read(".", 0).train.pixels, expected)


def test_mixed_sizes_need_image_size():
    put("a/1.png", X[0])
    put("b/1.jpg", X[1, :8])
    with pytest.raises(InputError, match=r"1\.jpg is 12 x 8; set image-size"):
        prepared(".")
    assert prepared(".", 10).train.shape == (3, 10, 10)


def test_an_unreadable_image_is_named():
    put("a/1.png", X[0])
    Path("a/2.png").write_bytes(Path("a/1.png").read_bytes()[:99])
    with pytest.raises(InputError, match=r"a/2\.png"):
        prepared(".")


def test_a_hub_data_set(tmp_path, monkeypatch):
    """The hub's client reads a local folder as it does a downloaded repository."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    datasets = pytest.importorskip("datasets")
    kinds = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(3))
    table = datasets.Dataset.from_dict({"img": list(map(Image.fromarray, X)), "label": Y}, kinds)
    for split in ("train", "test"):
        table.to_parquet(tmp_path / "repository" / f"{split}.parquet")
    assert prepared(f"hf:{tmp_path / 'repository'}").fingerprint == archive().fingerprint
    with pytest.raises(InputError, match="cannot load hf:"):
        prepared(f"hf:{tmp_path / 'nothing'}")
