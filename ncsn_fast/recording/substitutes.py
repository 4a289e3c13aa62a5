"""Replaces functions that cannot be recorded, for as long as a recording lasts."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch.overrides import _pop_mode_temporarily as pop_function_mode
from torch.utils._python_dispatch import _pop_mode_temporarily as pop_operation_mode
from torch.utils.checkpoint import checkpoint

from ncsn_fast.recording import fir
from ncsn_fast.recording.python_state import Namespace
from ncsn_fast.recording.recorder import Recorder
from ncsn_fast.recording.threads import in_new_thread

CHECKPOINT_OPTIONS = (
    "use_reentrant",
    "preserve_rng_state",
    "determinism_check",
    "debug",
    "early_stop",
)


class Substitutes:
    """Replaces `upfirdn2d` and torch's `checkpoint` in the globals that the module uses.

    Only the thread whose profile function is `observer` gets the replacements. Other threads still
    reach the originals.
    """

    def __init__(self, recorder: Recorder, observer: object) -> None:
        self.recorder, self.observer = recorder, observer
        self.replaced: list[tuple[Namespace, str]] = []
        self.agreements: dict[Any, bool] = {}

    def offer(self, namespace: Namespace, name: str) -> None:
        """Replace the global of this name, if it is `upfirdn2d` or `checkpoint`."""
        original = namespace.before.get(name)
        is_fir = name in fir.NAMES and callable(original)
        if not namespace.is_globals or not (is_fir or original is checkpoint):
            return
        ours = partial(self._upfirdn2d, original) if is_fir else self._checkpoint

        @wraps(original)  # type: ignore[arg-type]
        def substitute(*args: Any, **kwargs: Any) -> Any:
            return (ours if sys.getprofile() is self.observer else original)(*args, **kwargs)  # type: ignore[misc]

        self.replaced.append((namespace, name))
        namespace.live[name] = substitute

    def restore(self) -> None:
        for namespace, name in self.replaced:
            namespace.live[name] = namespace.before[name]

    def _checkpoint(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` directly, in place of `torch.utils.checkpoint.checkpoint`.

        A checkpoint only saves memory in the backward pass, so that pass is left to the module.
        """
        self.recorder.hides_gradients = True
        return function(*args, **{k: v for k, v in kwargs.items() if k not in CHECKPOINT_OPTIONS})

    def _upfirdn2d(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = self.record_upfirdn2d(original, args, kwargs)
        return original(*args, **kwargs) if result is None else result

    def record_upfirdn2d(self, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record the call as our `upfirdn2d`, or return None if `original` is not equivalent."""
        if (arguments := fir.bound_arguments(original, args, kwargs)) is None:
            return None
        device, options = self.recorder.device, (tuple(arguments[1].shape), *arguments[2:])
        if (key := (original, repr(options))) not in self.agreements:
            comparison = in_new_thread(
                partial(fir.agrees_with_ours, original, device, *options), device
            )
            self.agreements[key] = not comparison.exception() and comparison.result()
        if not self.agreements[key]:
            return None
        with pop_function_mode(), pop_operation_mode():
            return self.recorder.operation(fir.upfirdn2d, arguments, {})
