"""The two torch modes through which the recorder sees a `forward`."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ncsn_fast.recording.numbers import Number, with_numbers_as_tensors
from ncsn_fast.recording.recorder import Recorder
from ncsn_fast.recording.shapes import found_in

# These give Python a tensor's values or memory without an ATen operation.
READ_VALUES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage"}
READ_VALUES |= {"__repr__", "__format__", "storage", "__deepcopy__", "__reduce_ex__"}
USE_AUTOGRAD = {"grad", "backward", "register_hook", "retain_grad", "requires_grad_", "__set__"}
ASK_AUTOGRAD = {Tensor.requires_grad, Tensor.grad_fn, Tensor.is_leaf}


class OperationMode(TorchDispatchMode):
    """Sends each ATen operation to the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would make torch import its whole compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recorder.is_busy = True
        try:
            return self.recorder.operation(op, args, kwargs or {})
        finally:
            self.recorder.is_busy = False


class FunctionMode(TorchFunctionMode):
    """Makes meta tensors seem to be on the real device, and handles calls that bypass ATen."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, device = recorder, recorder.device
        self.answers = {
            Tensor.device: device,
            Tensor.is_cpu: device.type == "cpu",
            Tensor.is_cuda: device.type == "cuda",
            Tensor.is_meta: False,
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        recorder, name, kwargs = self.recorder, getattr(function, "__name__", ""), kwargs or {}
        if recorder.is_busy:
            return function(*args, **kwargs)
        if recorder.has_numbers and found_in([args, kwargs], Number):
            return with_numbers_as_tensors(function, args, kwargs)
        if name in USE_AUTOGRAD or getattr(function, "__self__", None) is Tensor.grad:
            recorder.refuse("it uses autograd, or assigns to a tensor's attribute")
        if not args or not isinstance(args[0], Tensor):
            return function(*args, **kwargs)
        if not recorder.is_literal(args[0]):
            self._check(name, args, kwargs)
        if name == "__get__":
            return self._attribute(function.__self__, args[0])
        return self._method(function, name, args, kwargs)

    def _check(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        """Refuse a method that reads the tensor's values or moves it to another type of device.

        The tensor is not a literal. If it is a real one, such as a weight, it is also noted as
        held, since Python may be reading its shape.
        """
        recorder = self.recorder
        if name in READ_VALUES:
            recorder.refuse(f"its Python code reads a tensor's values, by {name}")
        moved = [name] if name in ("cpu", "cuda") else []
        moved += found_in([args, kwargs], str | torch.device) if name == "to" else []
        if any(torch.device(device).type != recorder.device.type for device in moved):
            recorder.refuse("it moves a tensor to another device")
        if not args[0].is_meta:
            recorder.held[id(args[0])] = args[0]

    def _attribute(self, descriptor: Any, tensor: Tensor) -> Any:
        """Read a tensor's attribute, giving the device and dtype that the graph will run with."""
        recorder, read = self.recorder, partial(descriptor.__get__, tensor)
        if tensor.is_meta and descriptor in self.answers:
            return self.answers[descriptor]
        if descriptor is Tensor.dtype:
            return recorder.dtype_of(tensor)
        if descriptor in ASK_AUTOGRAD:
            if id(tensor) in recorder.held:
                return recorder.guard(read)
            recorder.hides_gradients |= recorder.has_gradients  # the true answer may be another
        return read()

    def _method(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a tensor's method, with arguments changed where a meta tensor would mislead it.

        Some methods would turn a Python list into a meta tensor, or report the meta device.
        """
        tensor, device = args[0], self.recorder.device
        if name == "__getitem__" and _is_one_index(args[1]):  # torch would read a 0-d index's value
            return tensor[args[1][None]][0]
        if name in ("__getitem__", "__setitem__"):
            index = tuple(map(_as_index, args[1])) if type(args[1]) is tuple else _as_index(args[1])
            args = tensor, index, *args[2:]
        elif tensor.is_meta and _needs_only_its_kind(name, args, kwargs):
            args = torch.empty(0, dtype=tensor.dtype, device=device), *args[1:]
        return function(*args, **kwargs)


def _needs_only_its_kind(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a method reads nothing of its tensor but the dtype and the device."""
    is_new = name in ("new", "new_tensor") and not found_in(args[1:], Tensor)
    return is_new or (name in ("type", "get_device") and len(args) == 1 and not kwargs)


def _is_one_index(index: Any) -> bool:
    is_placeholder = type(index) is Tensor and index.is_meta
    return is_placeholder and index.ndim == 0 and index.dtype in (torch.int32, torch.int64)


def _as_index(part: Any) -> Any:
    is_listed = isinstance(part, list | range) and all(isinstance(item, int) for item in part)
    return torch.tensor(part) if isinstance(part, np.ndarray) or (is_listed and part) else part
