"""Rewrite a sequence of torch's own layers once, for as long as only its weights change."""

import weakref
from contextlib import nullcontext
from typing import Any

from torch import nn

from clients.fast.comparison import settings_of
from clients.fast.rewrite import Rewritten
from clients.fast.tracing import refuse_hidden_code, trace
from clients.model_state import eval_mode

_kept: weakref.WeakKeyDictionary[nn.Module, dict[bool, tuple[object, Rewritten]]]
_kept = weakref.WeakKeyDictionary()


def rewrite_stock(model: nn.Module, *, frozen: bool) -> Rewritten:
    """A `frozen` pass is that of eval mode, whatever mode the model is in."""
    refuse_hidden_code(model)
    _, *layers = model.named_modules(remove_duplicate=False)
    now = [(name, layer, frozen or layer.training, settings_of(layer)) for name, layer in layers]
    kept = _kept.setdefault(model, {})
    if frozen not in kept or kept[frozen][0] != now:
        proxy: Any = weakref.proxy(model)  # or the entry would keep its own key alive
        with eval_mode(model) if frozen else nullcontext():
            kept[frozen] = now, Rewritten(proxy, trace(model), frozen=frozen)
    return kept[frozen][1]
