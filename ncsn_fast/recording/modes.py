"""The two torch modes through which the recorder sees a `forward`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ncsn_fast.recording.numbers import Number, with_numbers_as_tensors
from ncsn_fast.recording.recorder import Recorder
from ncsn_fast.recording.shapes import META, found_in

# These give Python a tensor's values or memory without an ATen operation.
READ_VALUES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage"}
READ_VALUES |= {"__repr__", "__format__", "storage", "__deepcopy__", "__reduce_ex__"}
USE_AUTOGRAD = {"grad", "backward", "register_hook", "retain_grad", "requires_grad_"}


class OperationMode(TorchDispatchMode):
    """Sends each ATen operation to the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its whole compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recorder.operation(op, args, kwargs or {})


class FunctionMode(TorchFunctionMode):
    """Makes meta tensors seem to be on the real device, and sees what passes ATen by."""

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
        if recorder.has_numbers and found_in([args, kwargs], Number):
            return with_numbers_as_tensors(function, args, kwargs)
        subject = args[0] if args and isinstance(args[0], Tensor) else None
        if name == "__get__" and function.__self__ in self.answers and args[0].device == META:
            return self.answers[function.__self__]
        if name == "__get__" and function.__self__ is Tensor.dtype and recorder.in_float32:
            return recorder.dtype_of(args[0])
        if name in USE_AUTOGRAD or name == "__set__":
            recorder.refuse(f"it uses autograd, or assigns to a tensor's attribute ({name})")
        if subject is not None and not recorder.is_literal(subject):
            if name in READ_VALUES:
                recorder.refuse(f"its Python code reads a tensor's values, by {name}")
            moved = [name] if name in ("cpu", "cuda") else []
            moved += found_in([args, kwargs], str | torch.device) if name == "to" else []
            if any(torch.device(device).type != recorder.device.type for device in moved):
                recorder.refuse("it moves a tensor to another device")
        # These would make a meta tensor of the data, and so lose it.
        if name == "new_tensor" and subject is not None:
            return torch.tensor(
                *args[1:], **{"dtype": subject.dtype, "device": recorder.device} | kwargs
            )
        if name in ("__getitem__", "__setitem__"):
            index = tuple(map(_as_index, args[1])) if type(args[1]) is tuple else _as_index(args[1])
            args = args[0], index, *args[2:]
        if name == "get_device":
            return -1 if recorder.device.index is None else recorder.device.index
        return function(*args, **kwargs)


def _as_index(part: Any) -> Any:
    is_listed = isinstance(part, list | range) and all(isinstance(item, int) for item in part)
    return torch.tensor(part) if isinstance(part, np.ndarray) or (is_listed and part) else part
