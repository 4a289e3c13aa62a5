"""Follows the Python side of a recorded call: which code runs, and which C functions it calls."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from types import FrameType
from typing import Any

from torch.overrides import _pop_mode_temporarily as pop_function_mode
from torch.utils._python_dispatch import _pop_mode_temporarily as pop_operation_mode

from ncsn_fast.recording import fir
from ncsn_fast.recording.modes import FunctionMode, OperationMode
from ncsn_fast.recording.python_state import Namespace, PythonState
from ncsn_fast.recording.recorder import Recorder

# Packages whose C functions give the same result for the same arguments, and do nothing else.
PURE_PACKAGES = {
    *("builtins", "math", "cmath", "_operator", "itertools", "_functools", "_collections"),
    *("collections", "_abc", "_warnings", "_weakref", "sys", "re", "_sre", "_struct", "_bisect"),
    *("_typing", "torch", "numpy"),
}
IMPURE_FUNCTIONS = {"print", "input", "breakpoint", "set_eval_frame", "manual_seed"}


class Observer:
    """Hears of every call through `sys.setprofile`, and looks away while the recorder works."""

    def __init__(self, recorder: Recorder, state: PythonState) -> None:
        self.recorder, self.state = recorder, state
        self.own_frame: FrameType | None = None
        self.imports = False
        self.replaced: list[tuple[Namespace, str]] = []
        self.agreements: dict[Any, bool] = {}

    def watch(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the function under observation."""
        sys.setprofile(self)
        try:
            return function(*args)
        finally:
            sys.setprofile(None)

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if self.own_frame is not None:
            if frame is self.own_frame and event == "return":
                self.own_frame = None
        elif event == "call":
            self._enter(frame)
        elif event == "c_call" and frame.f_globals is not globals():
            package = _package_of(function)
            if package not in PURE_PACKAGES or function.__name__ in IMPURE_FUNCTIONS:
                self.recorder.refuse(f"it calls {package}.{function.__name__}")

    def _enter(self, frame: FrameType) -> None:
        if frame.f_code in OWN_CODE:
            self.own_frame = frame
            return
        if frame.f_code.co_name == "_find_and_load":
            self.imports = True
            self.recorder.refuse("it imports a module")
        for namespace, name in self.state.enter(frame):
            if name in fir.NAMES and callable(original := namespace.live.get(name)):
                self.replaced.append((namespace, name))
                namespace.live[name] = self._substitute(original)
        if self.state.hidden:
            self.recorder.refuse(f"it uses a {self.state.hidden}, whose state cannot be watched")

    def restore(self) -> None:
        """Put back the functions that were replaced for the recording."""
        for namespace, name in self.replaced:
            namespace.live[name] = namespace.before[name]

    def _substitute(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def substitute(*args: Any, **kwargs: Any) -> Any:
            result = self._record_fir(original, args, kwargs)
            return original(*args, **kwargs) if result is None else result

        return substitute

    def _record_fir(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """None leaves the call to the original, as it does for every other thread."""
        is_recording = sys.getprofile() is self
        arguments = fir.bound_arguments(original, args, kwargs) if is_recording else None
        if arguments is None:
            return None
        options = tuple(arguments[1].shape), *arguments[2:]
        if (key := (original, repr(options))) not in self.agreements:
            with ThreadPoolExecutor(1) as unrecorded:
                compare = partial(fir.agrees_with_ours, original, self.recorder.device, *options)
                comparison = unrecorded.submit(compare)
                self.agreements[key] = not comparison.exception() and comparison.result()
        if not self.agreements[key]:
            return None
        with pop_function_mode(), pop_operation_mode():
            return self.recorder.operation(fir.upfirdn2d, arguments, {})


OWN_CODE = {
    FunctionMode.__torch_function__.__code__,
    OperationMode.__torch_dispatch__.__code__,
    Observer._record_fir.__code__,
}


def _package_of(function: Any) -> str:
    """Where a C function, or the class that defines a C method, comes from."""
    home = function.__module__
    if home is None:
        owner = function.__self__
        classes = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
        defining = (kind for kind in classes if function.__name__ in vars(kind))
        home = next((kind.__module__ for kind in reversed(list(defining))), "torch")
    return str(home).partition(".")[0]
