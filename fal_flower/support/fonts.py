"""Fonts for names in any script, from among those that are installed."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from matplotlib import get_cachedir
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.text import Text

_REGULAR = ("normal", 400)
_PLACEHOLDERS = "Last Resort"  # a font that has a box for every character


@contextmanager
def fonts_for(figure: Figure) -> Iterator[None]:
    """Give each text further fonts for the characters that its own lacks, and then draw."""
    for text in figure.findobj(Text):
        own = get_font(findfont(text.get_fontproperties()))
        lacking = [c for c in text.get_text() if c.isprintable() and not own.get_char_index(ord(c))]
        found = list(map(_family_with, lacking))
        if None in found:
            _say_once()
        if families := list(filter(None, found)):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ |Matplotlib currently does not support")
        yield


@cache
def _family_with(character: str) -> str | None:
    for font in sorted(fontManager.ttflist, key=lambda font: font.name):
        if (font.style, font.weight) != _REGULAR or font.name.startswith(_PLACEHOLDERS):
            continue
        # matplotlib's list outlives a font that is removed.
        if Path(font.fname).exists() and get_font(font.fname).get_char_index(ord(character)):
            return font.name
    return None


@cache
def _say_once() -> None:
    logging.getLogger(__name__).warning(
        "Some names have characters that no installed font has, so the pictures show boxes for "
        "them. Install a font for their script, such as a Noto font, and delete the font list in "
        "%s.",
        get_cachedir(),
    )
