"""Follows the Python side of a recorded call: which code runs, and which C functions it calls."""

import dis
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ncsn_fast.recording.modes import FunctionMode, OperationMode
from ncsn_fast.recording.numbers import NeedsValue, Number
from ncsn_fast.recording.python_state import PythonState
from ncsn_fast.recording.recorder import Recorder
from ncsn_fast.recording.substitutes import Substitutes

# Packages whose C functions give the same result for the same arguments, and do nothing else.
PURE_PACKAGES = {
    *("builtins", "math", "cmath", "_operator", "itertools", "_functools", "_collections"),
    *("collections", "_abc", "_warnings", "_weakref", "sys", "re", "_sre", "_struct", "_bisect"),
    *("_typing", "torch", "numpy"),
}
IMPURE_FUNCTIONS = {"print", "input", "breakpoint", "set_eval_frame", "manual_seed"}
IMPURE_FUNCTIONS |= {"is_inference_mode_enabled"}  # it is always False in the recording thread
# The observer ignores these functions, and everything that they call.
RECORDERS_OWN = {
    FunctionMode.__torch_function__.__code__,
    OperationMode.__torch_dispatch__.__code__,
    Substitutes.record_upfirdn2d.__code__,
}
# It ignores the code of these modules too, but does observe the Python functions that they call.
CALLING_ON = {"ncsn_fast.recording.substitutes", __name__}


class Observer:
    """A profile function, for `sys.setprofile`, that sees each call made during a recording.

    It passes Python frames to `state`, and refuses C functions that are not known to be pure.
    """

    def __init__(self, recorder: Recorder, state: PythonState) -> None:
        self.recorder, self.state = recorder, state
        self.substitutes = Substitutes(recorder, self)
        self.own_frame: FrameType | None = None
        self.imports = False

    def watch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function under observation."""
        sys.setprofile(self)
        try:
            return function(*args, **kwargs)
        finally:
            sys.setprofile(None)
            self.substitutes.restore()

    def __call__(self, frame: FrameType, event: str, subject: Any) -> None:
        """Handle one profile event. `subject` is the returned value or the called C function."""
        if self.own_frame is not None:
            if frame is self.own_frame and event == "return":
                self.own_frame = None
        elif frame.f_code in RECORDERS_OWN:
            self.own_frame = frame
        elif frame.f_globals.get("__name__") in CALLING_ON:
            return
        elif event == "call":
            self._enter(frame)
        elif event == "return" and frame.f_back:
            self.state.hand_to(frame.f_back, [subject])
        elif event == "c_call":
            package = _package_of(subject)
            if package not in PURE_PACKAGES or subject.__name__ in IMPURE_FUNCTIONS:
                self.recorder.refuse(f"it calls {package}.{subject.__name__}")
            self.state.hand_to(frame)

    def _enter(self, frame: FrameType) -> None:
        code, recorder = frame.f_code, self.recorder
        if code.co_name == "_find_and_load":
            self.imports = True
            recorder.refuse("it imports a module")
        # torch turns forward-mode gradients off while a custom autograd function runs.
        recorder.hides_gradients |= not torch._C._is_fwd_grad_enabled()
        if recorder.has_numbers and "type" in code.co_names and _may_see_a_numbers_type(frame):
            raise NeedsValue
        for entry in self.state.enter(frame):
            self.substitutes.offer(*entry)
        if self.state.hidden:
            recorder.refuse(f"it uses a {self.state.hidden}, whose state cannot be watched")


def _may_see_a_numbers_type(frame: FrameType) -> bool:
    """Whether the frame holds a `Number` and uses the built-in `type`.

    `isinstance` takes a `Number` for an int or a float, but `type` would give its real class.
    """
    loaded = (op.argval for op in dis.get_instructions(frame.f_code) if op.opname == "LOAD_GLOBAL")
    return any(type(value) is Number for value in frame.f_locals.values()) and "type" in loaded


def _package_of(function: Any) -> str:
    """The top-level package of a C function, or of the class that defines a C method."""
    home = function.__module__
    if home is None:
        owner = function.__self__
        classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
        defining = (kind for kind in classes if function.__name__ in vars(kind))
        home = next((kind.__module__ for kind in reversed(list(defining))), "torch")
    return str(home).partition(".")[0]
