"""The module that a worker trains. A small client takes less time to train than to build one."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fal_flower import plugins
from fal_flower.assembly.model import model_for
from fal_flower.config.schema import Config
from fal_flower.data.inputs import Task

_SPARE: dict[object, nn.Module] = {}


@contextmanager
def lent_model(config: Config, task: Task, *, fresh: bool = False) -> Iterator[nn.Module]:
    """Yield the run's model. Unless it is `fresh`, its weights may be another client's.

    A user's code may leave anything on a module, so with a plug-in each message gets a new one.
    """
    wanted = config, task.input.shape, len(task.labels), task.pretrained
    model = _SPARE.pop(wanted, None)
    forget_model()
    model = model_for(config, task) if fresh or model is None else model
    yield model
    if not plugins.references(config):
        _SPARE[wanted] = model


def forget_model() -> None:
    _SPARE.clear()
