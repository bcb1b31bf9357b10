"""A stand-in for a GPU: CPU values behind the device `meta`, under CUDA's rules.

It refuses a CPU tensor or generator among the device's, and notes every line that would wait for
the device. It knows nothing of autocast, cuDNN or branches on `is_cuda`.
"""

import traceback
from collections import Counter
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from clients.bounds import network
from clients.streams import Streams

DEVICE = torch.device("meta")

_aten = torch.ops.aten
_COPIES = {_aten._to_copy, _aten.copy_}
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_READS = {_aten._local_scalar_dense, _aten.nonzero, _aten.bincount, _aten.equal}


class _OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise RuntimeError("used outside PretendGPU")

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin, is_parameter = self.detach().clone(), isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin


class PretendGPU(TorchDispatchMode):
    """`waits` counts the synchronisations, by the line that made them."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.waits, self._device_seeds = Counter(), set()
        monkeypatch.setattr(Streams, "generator", lambda *asked: self._generator(*asked))
        monkeypatch.setattr(network, "_PLAIN_TENSORS", (*network._PLAIN_TENSORS, _OnDevice))
        monkeypatch.setattr(torch, "tensor", partial(_made_on_the_host, torch.tensor))

    def _generator(self, streams, purpose):
        """A generator cannot be made on `meta`, so the device's are known by their seeds."""
        generator = _Generator().manual_seed(seed := streams._seed(purpose))
        generator.pretends = streams.device
        if streams.device == DEVICE:
            self._device_seeds.add(seed)
        return generator

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, func.overloadpacket
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        reads_device = any(isinstance(each, _OnDevice) for each in tensors)
        reads_host = any(not isinstance(each, _OnDevice) and each.dim() for each in tensors)
        on_device = kwargs["device"] == DEVICE if kwargs.get("device") else reads_device
        may_mix = kind in _COPIES or (kind in _INDEXING and isinstance(args[0], _OnDevice))
        if reads_device and reads_host and not may_mix:
            raise RuntimeError(f"{func} has tensors on two devices")
        generator = kwargs.get("generator")
        if generator and (generator.initial_seed() in self._device_seeds) != on_device:
            raise RuntimeError(f"{func} has a generator on another device")
        masked = kind in _INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
        moved = kind in _COPIES and reads_device != on_device
        if moved or (reads_device and (kind in _READS or masked or reads_host)):
            self.waits[_caller()] += 1
        options = kwargs | {"device": "cpu"} if kwargs.get("device") else kwargs
        held_args, options = tree_map_only(_OnDevice, lambda each: each.held, (args, options))
        result = func(*held_args, **options)
        if not on_device or result is None:
            return result
        result = tree_map_only(torch.Tensor, _OnDevice, result)
        if reads_device and kind is not _aten._to_copy:
            return return_and_correct_aliasing(func, args, kwargs, result)
        return result


class _Generator(torch.Generator):
    @property
    def device(self):
        return self.pretends


def _made_on_the_host(make, data, *, device=None, **options):
    """`torch.tensor` would drop the values on `meta`, before any mode could see them."""
    return make(data, **options).to(device)


def _caller():
    frames = reversed(traceback.extract_stack())
    frame = next(f for f in frames if "/torch/" not in f.filename and f.filename != __file__)
    return f"{frame.filename}:{frame.lineno}"
