"""Handles a back end's failure, by falling back on the torch back end or reporting the cause."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from ncsn_fast.backends.choice import Choice, torch_instead


class HasChoice(Protocol):
    choice: Choice


def or_on_torch[Result](owner: HasChoice, attempt: Callable[[], Result]) -> Result:
    """Call `attempt`. If GPU kernels fail, switch the owner to the torch back end and retry.

    The failure is raised instead if memory ran out, if the device no longer works, or if the back
    end was asked for by name.
    """
    choice = owner.choice
    try:
        return attempt()
    except Exception as error:
        is_fatal = is_out_of_memory(error) or context_is_lost(choice.device)
        if is_fatal or not choice.backend_class.needs_self_test:
            raise
        cause = f"the {choice.backend!r} back end failed on {choice.device}: {whole_error(error)}"
        if choice.by_name:
            raise RuntimeError(cause) from error
        owner.choice = torch_instead(choice.device, choice.precision, cause)
    return attempt()


def whole_error(error: BaseException) -> str:
    """The error's full text, then those of its causes: Triton keeps the reason in the last."""
    text = "".join(traceback.format_exception_only(error)).strip()
    return text if error.__cause__ is None else f"{text}\ncaused by {whole_error(error.__cause__)}"


def is_out_of_memory(error: Exception) -> bool:
    on_cpu = "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


def context_is_lost(device: torch.device) -> bool:
    """Whether a fault has made CUDA unusable in this process.

    After a fault such as an illegal memory access, every CUDA call fails.
    """
    try:
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).synchronize()
    except RuntimeError:
        return True
    return False


@contextmanager
def explaining_lost_context(choice: Choice) -> Iterator[None]:
    """Tell the user what to do if a fault inside this block leaves the GPU unusable."""
    try:
        yield
    except RuntimeError as error:
        if choice.backend == "torch" or not context_is_lost(choice.device):
            raise
        raise RuntimeError(
            f"a fault on {choice.device} has ended this process's use of CUDA. Start a new "
            f"process, and pass backend='torch' to run without ncsn_fast's GPU kernels. "
            f"The fault was {whole_error(error)}"
        ) from error
