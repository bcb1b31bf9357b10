"""The folders, or the names of files, that say whose each example is."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fal_flower.data import groups
from fal_flower.data.labels import Names, folded
from fal_flower.data.people_in_paths import FILE_NAME, FOLDER, people_in, person_in
from fal_flower.data.readers.reading import Reading
from fal_flower.data.readers.split_names import role, without_role
from fal_flower.support.errors import InputError

NO_CLASS = {"image", "images", "img", "imgs", "unknown", "unlabeled", "unlabelled"}
_LETTER_AND_NUMBER = re.compile(r"(p|s|id)[-_ ]?[0-9]+", re.I)


class Entry(NamedTuple):
    split: str
    site: str
    label: str
    path: Path
    home: Path
    """The folder of its class."""


def like_people(names: Sequence[str]) -> bool:
    """Whether folders are named as people are, and as classes hardly are."""
    return all(person_in(name) or _LETTER_AND_NUMBER.fullmatch(name) for name in names)


def groups_of(entries: Sequence[Entry], root: Path, reading: Reading) -> Names | None:
    config, asked = reading.config, reading.config.group_column
    if not groups.finds_groups(config):
        return None
    if asked not in ("auto", FILE_NAME):
        level = "1" if asked == FOLDER else asked
        if not re.fullmatch(r"-?[1-9]", level):
            raise InputError(
                f"{root} is folders, so group-column={asked} must be a level: 1 for the folders in "
                f"each class, 2 for those within them, or -1 for those that hold the classes. "
                f"Or give {FILE_NAME}, for the start of each file's name"
            )
        names = [_folder_at(entry, int(level), root) for entry in entries]
        if not any(names) and not reading.for_a_model:
            raise InputError(f"group-column={asked} names a level that {root} does not have")
        reading.grouped_by = f"the folders at level {level}"
        return groups.as_groups(np.array(names))
    names = [_folder_at(entry, 1, root) for entry in entries]
    homes = defaultdict[str, set[Path]](set)
    for entry, name in zip(entries, names, strict=True):
        homes[name].add(entry.home)
    classes = {home for own in homes.values() for home in own}
    divided = sum(map(len, homes.values())) > len(classes)
    # Under privacy, one person's folder must not decide for the others.
    may_guess = asked == "auto" and not config.protects_data
    if may_guess and divided and all(names) and _one_for_each_person(entries, names):
        reading.grouped_by = "the folders in each class"
        return groups.as_groups(np.array(names))
    paths = [str(entry.path.relative_to(root)) for entry in entries]
    labels = np.array([entry.label for entry in entries])
    if found := people_in(paths, labels, config, by_folder=False, may_ask=not reading.for_a_model):
        reading.grouped_by = found.named_by
        return found.people
    named = list(filter(None, names))
    if divided and len(set(named)) < len(named) and not reading.for_a_model:
        raise InputError(
            f"the classes in {root} hold further folders, such as {named[0]}, which may each be "
            f"one person's. {groups.WHY}, so set group-column=1 if they are, and "
            f"group-column=none if not. If those folders are the classes, and the ones above them "
            f"sites, set partition=natural"
        )
    return None


def _one_for_each_person(entries: Sequence[Entry], names: Sequence[str]) -> bool:
    """A name such as batch1 recurs in every class, and a person's number seldom does."""
    distinct = list(set(names))
    pairs = {(folded(entry.label), name) for entry, name in zip(entries, names, strict=True)}
    numbered = all(map(groups.has_digit, distinct))
    return like_people(distinct) or (numbered and len(pairs) < 1.5 * len(distinct))


def _folder_at(entry: Entry, level: int, root: Path) -> str:
    """Count from the class's folder, and pass over those that only name a split or say `images`."""
    if level > 0:
        folders = entry.path.parent.relative_to(entry.home).parts
    else:
        folders = entry.home.parent.relative_to(root).parts[::-1]
    telling = [
        name
        for name in folders
        if name.lower() not in NO_CLASS and not (role(name) and not without_role(name))
    ]
    return telling[abs(level) - 1] if len(telling) >= abs(level) else ""
