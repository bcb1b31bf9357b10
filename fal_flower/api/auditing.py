"""`fal_flower.audit_model` and `fal_flower.certify_model`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from clients.examples import Examples
from clients.streams import Streams
from fal_flower.assembly.model import own_copy
from fal_flower.assembly.model_checks import logits_of
from fal_flower.audit.certificates.both import write_certificate
from fal_flower.audit.certificates.journal import Journal
from fal_flower.audit.certificates.proving import Method, prove
from fal_flower.audit.certificates.record import Certificate
from fal_flower.audit.examine import Effort, examine, threat
from fal_flower.audit.record import Audit
from fal_flower.audit.subject import Subject
from fal_flower.audit.writing import write_audit
from fal_flower.config.parse import absolute
from fal_flower.data.image_arrays import clean
from fal_flower.data.inputs import Input
from fal_flower.data.readers.dataset_classes import numbered
from fal_flower.data.readers.in_memory import Pair, gathered
from fal_flower.data.signal_arrays import kind_of
from fal_flower.support.errors import InputError
from fal_flower.support.files import check_writable
from fal_flower.support.progress import showing_tasks, warn
from fal_flower.support.signals import unwinding_first
from fal_flower.support.wording import counted


def audit_model(
    model: nn.Module,
    data: Any,
    rho: float | str,
    norm: str = "linf",
    *,
    fixed_columns: Sequence[int] = (),
    seed: int = 0,
    out: str | Path | None = None,
    **options: Any,
) -> Audit:
    """Measure any classifier's accuracy under strong attacks of radius `rho`.

    `data` is `(x, y)` or a `Dataset`, with inputs as floats in [0, 1] or uint8, and labels as
    indices of the model's outputs. `fixed_columns` are the indices of the table columns that an
    attacker cannot change. The `options` are `quick`, `full`, `examples`, `restarts`, `device` and
    `threads`, as in `fal-flower audit`. The model is not modified, and files are written only if
    you give a folder as `out`.
    """
    (rho, norm), effort = threat(rho, norm), Effort.checked(options)
    subject = _subject(model, data, rho, norm, fixed_columns, seed, effort)
    place = _writable(out)
    with unwinding_first(), showing_tasks() as show:
        record, verdict = examine(subject, effort, show)
        if place:
            shape = tuple(subject.examples.images.shape[1:])
            found = Input(kind=kind_of(shape), shape=shape)
            write_audit(place, record, verdict, found, list(map(str, subject.classes)))
    warn(record.warnings)
    return record


def certify_model(
    model: nn.Module,
    data: Any,
    rho: float | str,
    norm: str = "linf",
    *,
    fixed_columns: Sequence[int] = (),
    seed: int = 0,
    out: str | Path | None = None,
    **options: Any,
) -> Certificate:
    """Prove a lower bound on a classifier's robust accuracy. The arguments are `audit_model`'s.

    With `norm="linf"` the proof is by bound propagation, and `quick` uses interval bounds only.
    With `norm="l2"` it is by randomized smoothing, and covers the model's vote over noisy copies of
    each input. That needs `sigma`, the noise's standard deviation, and takes `draws` (copies of
    each input, by default 1000) and `confidence` (by default 0.999). The other `options` are
    `examples`, `device` and `threads`.
    """
    (rho, norm), method = threat(rho, norm), Method.checked(options)
    vote = method.vote(rho, norm)
    subject = _subject(model, data, rho, norm, fixed_columns, seed, method)
    place = _writable(out)
    with unwinding_first(), showing_tasks() as show:
        record, _ = prove(subject, vote, method, show, Journal())
        if place:
            write_certificate(place, record)
    warn(record.warnings)
    return record


def _writable(out: str | Path | None) -> Path | None:
    if out is None:
        return None
    place = Path(absolute(out))
    check_writable(place)
    return place


def _subject(
    model: nn.Module,
    data: Any,
    rho: float,
    norm: str,
    fixed_columns: Sequence[int],
    seed: int,
    effort: Effort,
) -> Subject:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be an nn.Module, not a {type(model).__name__}")
    copy = own_copy(model)
    copy.eval()
    with torch.no_grad(), Streams(seed).as_global("check"):
        examples, classes = _examples(copy, data)
    shape, movable = tuple(examples.images.shape[1:]), None
    if len(fixed_columns):
        if len(shape) != 1 or not set(fixed_columns) < set(range(shape[0])):
            raise InputError(
                f"fixed_columns must be the indices of some, not all, of a table's columns, and "
                f"these inputs have the shape {shape}"
            )
        movable = sorted(set(range(shape[0])) - set(fixed_columns))
    return Subject(
        model=copy,
        examples=Examples(*examples[torch.from_numpy(effort.rows(len(examples), seed))]),
        classes=range(classes),
        rho=rho,
        norm=norm,
        movable=movable,
        seed=seed,
    )


def _examples(model: nn.Module, data: Any) -> tuple[Examples, int]:
    """Inputs go as they are or, if the model refuses those, in the layout that `run` gives them."""
    pair = gathered(data, "data")
    if not isinstance(pair, Pair):
        raise InputError("data must be (x, y), or a Dataset of such pairs")
    x, y = np.asarray(pair.x), pair.y
    if y.dtype.kind not in "biuf" or y.size != len(y) or (y % 1).any():
        raise InputError(
            "each label must be a whole number: the index of its class among the model's "
            "outputs. If your datasets number their classes differently, give each a "
            "target_transform that returns that index"
        )
    try:
        inputs = torch.tensor(x if x.dtype == np.uint8 else x.astype(np.float32))
        examples = Examples(inputs, torch.tensor(y.reshape(-1).astype(np.int64)))
    except ValueError as error:
        raise InputError(str(error)) from None
    try:
        classes = logits_of(model, examples[:2].x.clone(), None, "the model").shape[1]
    except InputError:
        laid_out = clean(x, y, "x").inputs if x.ndim in (3, 4) else x
        if laid_out.shape == x.shape:
            raise
        return _examples(model, (laid_out, y))
    if not 0 <= y.min() <= y.max() < classes:
        raise InputError(
            f"the labels run from {y.min():g} to {y.max():g}, and the model's outputs from 0 to "
            f"{classes - 1}"
        )
    if (named := numbered(data, y)) and (count := min(map(len, named.classes))) < classes:
        told = (
            f"The data numbers its {counted(count, 'class name')} from 0, but the model has "
            f"{classes} outputs. If the data lacks one of the model's classes, give it a "
            f"target_transform that maps its labels to the model's"
        )
        warn([told])
    return examples, classes
