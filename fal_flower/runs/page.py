"""`report.html`: a run's latest evaluation, for all sites together and for each one."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fal_flower.privacy.guarantee import Guarantee
from fal_flower.runs.classification import Counts, confusion_figures
from fal_flower.runs.manifest import Manifest
from fal_flower.runs.tables import Row, Tested
from fal_flower.support import files, pages
from fal_flower.support.wording import counted, listed, radius_text, unguarded

PAGE = "report.html"
_MOST_CLASSES, _MOST_SITES = 20, 50  # that get a confusion matrix
_FEW = 10
_HEADINGS = {"auc": "AUC", "precision": "Precision", "recall": "Recall", "f1": "F1"}
_BOTH = "Each cell has the clean figure, and then the figure under attack."


def write_page(folder: Path, manifest: Manifest, tested: Tested, title: str) -> None:
    parts = [*sections(manifest, tested), *_pictures(folder, manifest)]
    files.replace(folder / PAGE, pages.page(title, parts).encode())


def sections(manifest: Manifest, tested: Tested) -> Iterator[str]:
    config, (number, sites, classes, cells) = manifest.config, tested
    if not sites:
        return
    yield pages.element(
        "p",
        f"The figures are for test examples, after round {number} of {config.rounds}. The attack "
        f"is {config.eval_attack_steps} steps of projected gradient descent (PGD) at "
        f"{radius_text(config.radius, config.norm)}. A stronger attack may lower them: "
        f"fal-flower audit tries several, and fal-flower report shows what it found.",
    )
    if manifest.local:
        yield pages.element("p", "Each site has its own model.")
    if manifest.collapsed:
        yield pages.warnings(["The model predicts one class."])
    yield pages.warnings(manifest.privacy_warnings)
    if privacy := manifest.privacy:
        uncovered = "; ".join(privacy.not_covered)
        yield pages.element("p", f"{privacy.statement()}. It does not cover: {uncovered}.")
    if liars := [manifest.sites[client] for client in config.liars]:
        told = f"This run simulates lies by {listed('site', liars)}. Only honest sites are scored."
        yield pages.warnings([told])
    yield pages.element("h2", "All sites")
    if privacy and privacy.held_out and not cells:
        yield _noised(privacy, len(manifest.labels), tested)
        return
    yield pages.table(
        _figure_cells("Site", [_pooled(classes), *sites], "Accuracy"),
        f"Each site's figures, and those of all examples together. {_BOTH} AUC, the area under "
        f"the ROC curve, is the chance that the model scores an example of a class above one of "
        f"another; 0.5 is a guess, and a site with one class has none. AUC, precision, recall and "
        f"F1 are means over the classes that the site has.",
    )
    yield pages.warnings(_too_few(cells))
    yield pages.table(
        _figure_cells("Class", classes),
        f"Each class against the rest, over all sites. {_BOTH} Precision is the share of the "
        f"class's predictions that are right, recall (sensitivity) is the share of its examples "
        f"that are found, and F1 is their harmonic mean.",
    )
    names = list(manifest.class_names)
    if not cells or len(names) > _MOST_CLASSES:
        return
    yield _confusion(cells, names, "all sites")
    if 1 < len(sites) <= _MOST_SITES:
        for site in sites:
            yield pages.element("h2", f"Site {site['site']}")
            own = [cell for cell in cells if cell["client"] == site["client"]]
            yield _confusion(own, names, f"site {site['site']}")


def _noised(privacy: Guarantee, classes: int, tested: Tested) -> str:
    cells = [["Site", "People", "Accuracy", "Margin of the noise"]]
    parts = [(_pooled(tested.classes), len(tested.sites)), *((row, 1) for row in tested.sites)]
    for row, sites in parts:
        people, both = int(row["examples"]), _both(row["clean_accuracy"], row["robust_accuracy"])
        margin = privacy.score_margin(classes, sites, people)
        cells.append([str(row["site"]), f"{people:,}", both, f"± {margin:.2f}"])
    return pages.table(
        cells,
        f"Each site's accuracy, and that of all together. {_BOTH} For privacy the counts have "
        f"noise, which stays within the margin 19 times in 20.",
    )


def _too_few(cells: Sequence[Row]) -> list[str]:
    sizes = Counter[tuple[str, str]]()
    for cell in cells:
        sizes[str(cell["site"]), str(cell["class"])] += int(cell["clean"])
    if not (sites := list({site: None for (site, _), size in sizes.items() if size < _FEW})):
        return []
    return [
        f"A class has fewer than {_FEW} test examples at {listed('site', sites)}, so the means "
        f"over classes say little there."
    ]


def _pooled(classes: Sequence[Row]) -> Row:
    sizes = [int(row["examples"]) for row in classes]
    pooled: Row = {"site": "All together", "examples": sum(sizes)}
    for name in classes[0].keys() - {"round", "class", "split", "examples"}:
        own = np.array([float(row[name] or math.nan) for row in classes])
        pooled[name] = float(np.average(own, weights=sizes if "accuracy" in name else None))
    return pooled


def _figure_cells(noun: str, rows: Sequence[Row], *more: str) -> list[list[str]]:
    cells = [[noun, "Examples", *more, *_HEADINGS.values()]]
    pairs = [("clean_accuracy", "robust_accuracy")] * len(more)
    pairs += [(name, f"robust_{name}") for name in _HEADINGS]
    for row in rows:
        figures = (_both(*(row.get(name, "") for name in pair)) for pair in pairs)
        cells.append([str(row[noun.lower()]), f"{int(row['examples']):,}", *figures])
    return cells


def _both(clean: float | str, attacked: float | str) -> str:
    if clean == "" or math.isnan(float(clean)):
        return "-"
    return f"{float(clean):.3f} / {float(attacked):.3f}"


def _confusion(cells: Sequence[Row], names: list[str], where: str) -> str:
    counts: Counts = np.zeros((2, len(names), len(names)), np.int64)
    # The tables of formats 1 to 3 do not tell a name that looks guarded from one that is.
    places = {unguarded(n): k for k, n in enumerate(names)} | {n: k for k, n in enumerate(names)}
    for cell in cells:
        true, predicted = (places[str(cell[name])] for name in ("class", "predicted"))
        counts[:, true, predicted] += int(cell["clean"]), int(cell["attacked"])
    clean, attacked = map(confusion_figures, counts)
    examples = int(counts[0].sum())
    rows = [["True class", *(f"Called {n}" for n in names), *(_HEADINGS[n] for n in clean)]]
    for k, name in enumerate(names):
        figures = (_both(clean[figure][k], attacked[figure][k]) for figure in clean)
        rows.append([name, *(f"{a:,} / {b:,}" for a, b in counts[:, k].T), *figures])
    return pages.table(
        rows,
        f"The confusion matrix of {counted(examples, 'test example')} at {where}: how many "
        f"of each class the model gave to each class. {_BOTH}",
    )


def _pictures(folder: Path, manifest: Manifest) -> Iterator[str]:
    first = "The gap is robust accuracy on training examples, less that on test examples."
    if manifest.config.protects_examples:
        first = "ε is the privacy that the run has spent."
    captions: Mapping[str, str] = {
        "gap.png": f"Accuracy over the rounds, as a mean over the sites. An example is robust if "
        f"the model is right both with and without the attack. {first}",
        "breakdown.png": "Clean and robust test accuracy of the worst sites and classes. n is the "
        "number of test examples.",
    }
    yield pages.element("h2", "Pictures")
    for name, caption in captions.items():
        if (folder / name).exists():
            yield pages.picture(folder / name, caption)
