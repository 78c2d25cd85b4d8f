"""A stand-in for a CUDA device, on any machine.

Its tensors are CPU tensors whose storage is marked. Inside `simulated` they say that they are on ``cuda:0``, so the
library takes its CUDA branches. What CUDA would refuse, or would get wrong now and then, raises a `DeviceFault`.
"""

import contextlib
import os
import weakref
from unittest import mock

import numpy as np
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
_SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "bincount"}
_MAKERS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_ABOUT_THE_TENSOR = {"__get__", "__set__", "__len__", "dim", "size", "_has_compatible_shallow_copy_type"}


class DeviceFault(BaseException):
    """Not an Exception, so that the code under test cannot catch it."""


class Stream:
    """Counts its kernels, and knows how many of another stream's it has waited for."""

    def __init__(self, device=None):
        self.kernels, self.waited = 0, {}

    def wait_stream(self, other):
        self.waited[other] = other.kernels

    def comes_after(self, other, kernels):
        return other is self or self.waited.get(other, 0) >= kernels


def _tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple | dict):
        return [found for item in (value.values() if isinstance(value, dict) else value) for found in _tensors_in(item)]
    return []


def _writer(tensor):
    """Return the stream and the kernel that made a tensor, or None for one on the CPU."""
    return getattr(tensor.untyped_storage(), "writer", None) if tensor.layout == torch.strided else None


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


class Simulator(TorchFunctionMode):
    """Attributes:
    waits: The calls that would have made the CPU wait for the device, and copies from unpinned memory, which may.
    transfers: The number of copies in either direction.
    pinned_by_copy: The bytes that ``pin_memory()`` has copied.
    """

    def __init__(self):
        super().__init__()
        self.waits, self.transfers, self.pinned_by_copy = [], 0, 0
        self.main = self.current = Stream()
        self._process, self._blocks = os.getpid(), weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _ABOUT_THE_TENSOR:
            return self._attribute(func, args, kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._to(name, *args, **kwargs)
        if name == "is_pinned":
            return self._is_pinned(args[0])
        if name == "pin_memory":
            return self._pin(args[0])
        if kwargs.pop("pin_memory", False):
            return self._pinned(func(*args, **kwargs))
        wanted, tensors = kwargs.get("device"), _tensors_in([args, kwargs])
        on_device = [tensor for tensor in tensors if _writer(tensor)]
        if not (on_device or _is_cuda(wanted)):
            return func(*args, **kwargs)
        if wanted is not None:
            kwargs["device"] = "cpu"
        if name in _MAKERS:
            return self._to("to", func(*args, **kwargs), wanted or CUDA)
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise DeviceFault("A CUDA tensor cannot become an array.")
            return func(self._to("cpu", args[0]), **kwargs)
        self._check(name, args, kwargs, tensors, on_device)
        result = func(*args, **kwargs)
        return self._made(result, tensors) if wanted is None or _is_cuda(wanted) else result

    def _attribute(self, func, args, kwargs):
        name = getattr(getattr(func, "__self__", None), "__name__", "") if func.__name__ == "__get__" else ""
        if name in ("device", "is_cuda", "is_cpu", "grad") and _writer(args[0]):
            return self._made(func(*args)) if name == "grad" else {"device": CUDA, "is_cuda": True}.get(name, False)
        return func(*args, **kwargs)

    def _check(self, name, args, kwargs, tensors, on_device):
        self._use(on_device)
        on_host = [tensor for tensor in tensors if tensor.ndim and not _writer(tensor)]
        if name in ("__getitem__", "__setitem__") and _writer(args[0]):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            for part in index:
                is_tensor = isinstance(part, Tensor)
                if isinstance(part, list | np.ndarray) or (is_tensor and part.ndim and not _writer(part)):
                    self._transfer("an index from the CPU", waits=True)
                elif is_tensor and (part.dtype == torch.bool or not part.ndim) and name == "__getitem__":
                    self.waits.append("an index whose values size the result")
            if any(tensor.ndim and not _writer(tensor) for tensor in _tensors_in(args[2:])):
                self._transfer("an assignment from the CPU", waits=True)
        elif name == "copy_" and on_host:
            self._transfer("copy_", waits=True)
        elif on_host and on_device:
            raise DeviceFault(f"{name} got tensors of two devices.")
        if name in _READS | _SIZED_BY_VALUES:
            self.waits.append(name)
        if name == "grid_sample" and kwargs.get("padding_mode") == "border":
            raise DeviceFault("MPS lacks the padding mode 'border' on torch 2.8 and 2.9.")

    def _use(self, tensors):
        if os.getpid() != self._process:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if not self.current.comes_after(self.main, self.main.kernels):
            raise DeviceFault("A side stream may write memory that a queued step still reads.")
        if not all(self.current.comes_after(*_writer(tensor)) for tensor in tensors):
            raise DeviceFault("A tensor is read before the stream that writes it has been waited for.")

    def _made(self, result, inputs=()):
        given = [tensor.untyped_storage() for tensor in inputs]
        for storage in (tensor.untyped_storage() for tensor in _tensors_in(result)):
            if not hasattr(storage, "writer") and not any(storage is own for own in given):
                self.current.kernels += 1
                storage.writer = self.current, self.current.kernels
        return result

    def _to(self, name, tensor, *args, copy=False, **kwargs):
        is_there = bool(_writer(tensor))
        if name != "to":
            goes_there, dtype, is_queued = name == "cuda", None, kwargs.get("non_blocking", False)
        elif args and isinstance(args[0], Tensor):
            goes_there, dtype, is_queued = bool(_writer(args[0])), args[0].dtype, False
        else:
            device, dtype, is_queued, _ = torch._C._nn._parse_to(*args, **kwargs)
            goes_there = is_there if device is None else device.type == "cuda"
        result = tensor.to(dtype or tensor.dtype, copy=copy or goes_there != is_there)
        if result is not tensor and (is_there or goes_there):
            self._use([tensor] * is_there)
        if goes_there != is_there:
            is_queued = is_queued and goes_there and (self._is_pinned(tensor) or not tensor.numel())
            self._transfer("a copy to the device" if goes_there else "a copy to the CPU", waits=not is_queued)
            if is_queued and tensor.numel() and not hasattr(tensor.untyped_storage(), "is_block"):
                raise DeviceFault("torch cannot tell which pinned block this copy reads, and may hand it out again.")
        return self._made(result) if goes_there else result

    def _transfer(self, what, waits):
        self.transfers += 1
        self.waits += [what] * waits

    def _is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - start < block.nbytes() for start, block in self._blocks.items())

    def _pin(self, tensor):
        if _writer(tensor):
            raise DeviceFault("Only CPU tensors can be pinned.")
        if self._is_pinned(tensor):
            return tensor
        self.pinned_by_copy += tensor.nbytes
        return self._pinned(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor))

    def _pinned(self, tensor):
        storage = tensor.untyped_storage()
        storage.is_block, self._blocks[storage.data_ptr()] = True, storage
        return tensor


class _AnyGenerator(type):
    """Stands for torch.Generator, and makes one for the CPU whatever the device."""

    def __call__(cls, device=None):
        return torch._C.Generator()

    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


@contextlib.contextmanager
def simulated():
    """Give a `Simulator` that is ``cuda:0`` for the block."""
    from lightning_data_kit.engine.loading import devices

    simulator = Simulator()
    cuda = {
        "Stream": Stream,
        "stream": simulator.stream,
        "current_stream": lambda device=None: simulator.current,
        "is_initialized": lambda: True,
        "get_rng_state": lambda device=None: torch.empty(0),
        "set_rng_state": lambda state, device=None: None,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch, "Generator", _AnyGenerator("Generator", (), {})),
        mock.patch.object(devices, "_side_stream", mock.Mock(return_value=Stream())),
        simulator,
    ):
        yield simulator


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_arguments():
    """Return what puts a Trainer on the simulated device."""
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(CUDA, _Accelerator())}
