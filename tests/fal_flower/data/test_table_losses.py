"""What reading a table leaves out or changes is the right thing, and the user is told."""

from pathlib import Path

import pytest

from tests.fal_flower.data.test_layouts import told


def read(text, **keys):
    Path("t.csv").write_text(text)
    return told("t.csv", **keys)


def labelled(labels):
    return "x,label\n" + "".join(f"{n % 7},{label}\n" for n, label in enumerate(labels * 5))


@pytest.mark.parametrize(
    "pair", [(">9K", ">9K."), ("no-show", "No show"), ("1.00", "1"), ("'a'", "a"), ("é", "e")]
)
def test_labels_that_look_alike_get_a_warning(pair):
    assert "spell them alike" in read(labelled(list(pair)))[1]


def test_labels_that_differ_by_a_sign_get_none():
    labels = ["A+", "A-", "A", "<=9K", ">9K", "1.5", "15", "1-5", "-15", "+", "."]
    assert "spell them alike" not in read(labelled(labels))[1]
