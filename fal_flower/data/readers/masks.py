"""Segmentation masks among folders, which would pass for a class or for examples of one."""

import re

from fal_flower.data.other_tasks import IF_CLASSES
from fal_flower.data.readers.file_tree import Folder
from fal_flower.data.readers.split_names import without_role
from fal_flower.support.errors import InputError

_MASK = r"masks?|labels?|annotations?|annots?|seg(s|mentations?)?|gt|ground[-_ ]?truths?"
_MASKS = re.compile(rf"(.*[-_ ])?({_MASK})(tr|ts)?", re.I)
_IMAGES = re.compile(r"(.*[-_ ])?(images?|imgs?|scans?|frames?|inputs?)(tr|ts)?", re.I)
_MASK_FILE = re.compile(rf"(.+)[-_ .]({_MASK})", re.I)


def refuse_masks(folder: Folder) -> None:
    if found := _masks_in(folder):
        raise InputError(
            f"{folder.path} holds segmentation masks, such as {found}, and only classes can be "
            f"learnt. To classify the images, give them a folder for each class, without the "
            f"masks. {IF_CLASSES}"
        )
    for inner in folder.folders.values():
        refuse_masks(inner)


def _masks_in(folder: Folder) -> str | None:
    """`mask` and `no_mask` are classes, so masks must lie beside images that they belong to."""
    names = {name: without_role(name) or name for name in folder.folders}
    if any(map(_IMAGES.fullmatch, names.values())):
        for name, word in names.items():
            if _MASKS.fullmatch(word):
                return f"{name}/"
    stems = {path.stem for path in folder.loose}
    for path in folder.loose:
        if (mask := _MASK_FILE.fullmatch(path.stem)) and mask[1] in stems:
            return path.name
    return None
