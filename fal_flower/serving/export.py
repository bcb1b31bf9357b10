"""Write a model as ONNX, and prove that the file computes what torch does."""

import io
import json
import logging
import warnings
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from clients.streams import Streams
from fal_flower.assembly.trial import is_random
from fal_flower.runs.manifest import Manifest
from fal_flower.support import files
from fal_flower.support.errors import InputError, RunError

_TOLERANCE = 1e-4  # of the largest logit
_NAMES: dict[str, Any] = {"input_names": ["input"], "output_names": ["logits"]}


def export_onnx(model: nn.Module, manifest: Manifest, path: Path) -> None:
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("export needs ONNX; install fal-flower with its `export` extra")
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} must be a file's name that ends in .onnx")
    files.check_writable(path.parent)
    streams, shape = Streams(0), manifest.input.shape
    traced, *others = (
        torch.rand(n, *shape, generator=streams.generator(str(n))) for n in (3, 1, 16)
    )
    with streams.as_global("export"):
        if is_random(model, traced):
            raise InputError("the model is random in eval mode, so no export could be checked")
        graph = _converted(model, traced)
    for key, value in _metadata(manifest).items():
        graph.metadata_props.add(key=key, value=value)
    content = graph.SerializeToString()
    for x in (*others, traced.round()):
        _check_logits(content, model, x)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(path, content)


def _converted(model: nn.Module, x: torch.Tensor) -> Any:
    import onnx

    # torch.export takes no TorchScript, and unrolls or fixes the batch of a recurrent layer.
    by_tracing = any(isinstance(m, torch.jit.ScriptModule | nn.RNNBase) for m in model.modules())
    logging.disable(logging.WARNING)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            redirect_stdout(None),
        ):
            if by_tracing:
                saved: Any = io.BytesIO()
                axes = {"input": {0: "batch"}, "logits": {0: "batch"}}
                torch.onnx.export(model, (x,), saved, dynamo=False, dynamic_axes=axes, **_NAMES)
                return onnx.load_from_string(saved.getvalue())
            program = torch.onnx.export(model, (x,), dynamic_shapes=({0: "batch"},), **_NAMES)
    except Exception as error:  # the exporter runs the user's code
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(f"torch cannot export this model to ONNX: {reason}") from error
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return graph


def _metadata(manifest: Manifest) -> dict[str, str]:
    config, table = manifest.config, bool(manifest.input.columns)
    description = (
        "float32 rows. For each of the input's columns in turn: (value - low) / (high - low), "
        "clipped to [0, 1], or a 1 at its category; then, if it has gaps, a 1 if it is empty."
        if table
        else "float32 NCHW images in [0, 1], RGB or grey. Any normalisation is inside the model."
    )
    return {
        "classes": json.dumps(manifest.classes, ensure_ascii=False),
        "input": manifest.input.model_dump_json(),
        "description": description,
        "rho": str(config.radius),
        "norm": config.norm,
    }


@torch.no_grad()
def _check_logits(content: bytes, model: nn.Module, x: torch.Tensor) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        (found,) = session.run(None, {"input": x.numpy()})
    except Exception as error:  # onnxruntime has error types of its own
        raise RunError(f"the exported model fails on a batch of {len(x)}: {error}") from None
    expected = model(x).numpy()
    worst = float(np.abs(found - expected).max()) if found.shape == expected.shape else np.inf
    if not worst <= _TOLERANCE * max(1, np.abs(expected).max()):
        raise RunError(
            f"the exported model's logits differ from torch's by {worst:.2g}, so nothing was "
            f"written. Look for Python branches on the input, or on the batch's size"
        )
