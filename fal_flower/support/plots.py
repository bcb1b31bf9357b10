"""What all figures share: colour-blind safe colours, and no global matplotlib state."""

import io
from pathlib import Path
from typing import Any, Literal

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fal_flower.support.errors import InputError
from fal_flower.support.files import replacing
from fal_flower.support.fonts import fonts_for

BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#444444"

_PALETTE = (BLUE, ORANGE, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito


class Shown(Figure):
    """A notebook shows a plain figure only once pyplot has been imported."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        with fonts_for(self):
            self.savefig(picture, format="png")
        return picture.getvalue()


def tidy(axes: Axes, grid: Literal["x", "y"] = "y") -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#e6e6e6")
    axes.set_axisbelow(True)


def whole_ticks(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def line_style(number: int) -> dict[str, Any]:
    """Tell lines apart by marker and dashes too, for print in grey."""
    turn, place = divmod(number, len(_PALETTE))
    return {
        "color": _PALETTE[place],
        "marker": "os^vDPX"[(place + turn) % 7],
        "linestyle": ("-", "--", ":", "-.")[turn % 4],
        "markersize": 4,
    }


def save(figure: Figure, path: Path) -> None:
    if path.suffix not in (".png", ".pdf"):
        raise InputError(f"{path} must end in .png or .pdf")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Journals refuse Type 3 fonts. Without a date, the same figure has the same bytes.
    with replacing(path) as file, rc_context({"pdf.fonttype": 42}), fonts_for(figure):
        figure.savefig(file, format=path.suffix[1:], dpi=150, metadata={"CreationDate": None})
