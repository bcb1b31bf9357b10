"""`fal-flower partition`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fal_flower.cli.common import Words, config_from, console, print_table, short
from fal_flower.config.parse import absolute
from fal_flower.support.files import creating_folder

if TYPE_CHECKING:
    from fal_flower.data.images import Splits

_MOST_ROWS = 50


def partition(
    words: Words = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for site-N.npz files and the heat map.")
    ] = None,
) -> None:
    """Show how the data is split among clients, and export a file for each site."""
    from fal_flower.data.heat_map import draw_split
    from fal_flower.data.npz import write_npz
    from fal_flower.data.shards import make_shards

    config = config_from(words, writes_run=False)
    shards = make_shards(config)
    counts, classes = show_split(shards)
    if out is None:
        draw_split(Path("partition.png"), counts, classes)
        console.print("Drew partition.png. To export a file for each site, add --out DIR.")
        return
    target = Path(absolute(out))
    with creating_folder(target) as folder:
        draw_split(folder / "partition.png", counts, classes)
        for client, shard in enumerate(shards):
            write_npz(folder / f"site-{client}.npz", shard)
    console.print(
        f"Wrote site-0.npz to site-{len(shards) - 1}.npz and partition.png in {short(target)}"
    )


def show_split(shards: "list[Splits]") -> tuple[list[list[int]], list[str]]:
    """Print a row for each client. Return their training counts by class, and the classes."""
    from fal_flower.data.partition import heterogeneity
    from fal_flower.data.shards import classes_of

    classes = classes_of(shards)
    tallies = [shard.train.counts() for shard in shards]
    counts = [[tally.get(label, 0) for label in classes] for tally in tallies]
    cells = [["client", "train", "test", "classes", "most common"]]
    for client, (shard, tally) in enumerate(zip(shards[:_MOST_ROWS], tallies, strict=False)):
        top = sorted(tally, key=tally.__getitem__, reverse=True)[:3]
        shares = ", ".join(f"{label} ({tally[label] / len(shard.train):.0%})" for label in top)
        cells.append([*map(str, (client, len(shard.train), len(shard.test), len(tally))), shares])
    print_table(cells)
    if len(shards) > _MOST_ROWS:
        console.print(f"and {len(shards) - _MOST_ROWS} more clients")
    shape = " x ".join(map(str, shards[0].train.shape))
    console.print(
        f"{len(classes)} classes of {shape} images; heterogeneity {heterogeneity(counts):.3f}"
    )
    return counts, classes
