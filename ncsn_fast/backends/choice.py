"""Which back end runs, on which device, in which precision, and why."""

import os
import subprocess
import warnings
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec

import torch

from ncsn_fast import FallbackWarning
from ncsn_fast.backends.hashing import HashKernel
from ncsn_fast.backends.interface import DTYPES, Backend

BACKENDS = {
    "triton": ("gpu.backend", "TritonBackend"),
    "cuda": ("gpu.cuda", "CudaBackend"),
    "cpu": ("cpu", "CpuBackend"),
    "torch": ("portable", "TorchBackend"),
}


@dataclass(frozen=True)
class Choice:
    backend: str
    device: torch.device
    precision: str
    reason: str = field(default="", compare=False)
    by_name: bool = False  # the user asked for this back end, so no other may replace it

    @property
    def backend_class(self) -> type[Backend]:
        module, name = BACKENDS[self.backend]
        return getattr(import_module(f"ncsn_fast.backends.{module}"), name)  # type: ignore[no-any-return]

    def hash_kernel(self, device: torch.device) -> HashKernel | None:
        """For weights on `device`, which need not be the one that the network runs on."""
        if device.type == "cpu" and has_cpu_kernels():
            return Choice("cpu", device, "fp32").backend_class.hash_kernel()
        is_own_gpu = device.type == "cuda" and device == self.device
        return self.backend_class.hash_kernel() if is_own_gpu else None

    def __str__(self) -> str:
        return f"{self.backend} on {self.device} in {self.precision} ({self.reason})"


def resolve_device(device: torch.device | str | None, backend: str | None = None) -> torch.device:
    """With its index. None is the best device present that `backend` could use."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        device = "cpu" if backend == "cpu" or accelerator is None else accelerator
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or device.type != accelerator.type:
        raise ValueError(f"device {device} is not present, or this build of torch cannot use it")
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    if index >= torch.accelerator.device_count():
        raise ValueError(f"device {device} is not present")
    return torch.device(device.type, index)


def default_precision(device: torch.device) -> str:
    tf32_is_off = device.type == "cuda" and torch.backends.cudnn.conv.fp32_precision != "tf32"  # type: ignore[attr-defined]
    return "fp32" if device.type == "cpu" or tf32_is_off else "fp16"


def choose(device: torch.device, backend: str | None, precision: str | None) -> Choice:
    precision = precision or default_precision(device)
    if precision not in DTYPES:
        raise ValueError(f"precision is {precision!r}; choose from {list(DTYPES)}")
    if backend is not None:
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}; choose from {list(BACKENDS)}")
        if obstacle := _unsuited(backend, device, precision) or _missing(backend):
            raise ValueError(f"backend {backend!r} cannot run: {obstacle}")
        return Choice(backend, device, precision, "asked for", by_name=True)
    fused = "cpu" if device.type == "cpu" else "triton"
    if precision == "fp8" and (obstacle := _unsuited(fused, device, precision) or _missing(fused)):
        raise ValueError(
            f"precision 'fp8' cannot run: {obstacle}. backend='torch' simulates it, slowly"
        )
    if obstacle := _unsuited(fused, device, precision):
        return Choice("torch", device, precision, obstacle)
    if obstacle := _missing(fused):
        return torch_instead(device, precision, obstacle)
    return Choice(fused, device, precision, "the fastest for this device")


def torch_instead(device: torch.device, precision: str, cause: str) -> Choice:
    """The torch back end in place of the default one, with a warning that gives the cause."""
    message = f"ncsn_fast runs on its slower torch back end: {cause}"
    warnings.warn(message, FallbackWarning, stacklevel=1)
    return Choice("torch", device, precision, cause.partition("\n")[0])


def has_cpu_kernels() -> bool:
    return find_spec("ncsn_kernels._cpu") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _unsuited(backend: str, device: torch.device, precision: str) -> str | None:
    if backend == "cpu" and (device.type, precision) != ("cpu", "fp32"):
        return f"the C++ kernels run in fp32 on a CPU, not in {precision} on {device}"
    interpreted = backend == "triton" and interpreting() and device.type == "cpu"
    if interpreted and precision == "fp8":
        return "Triton's interpreter rounds to fp8 wrongly"
    if backend in ("triton", "cuda") and not interpreted:
        if device.type != "cuda" or torch.version.hip:
            return f"the GPU kernels need an NVIDIA GPU, and the device is {device}"
        capability = torch.cuda.get_device_capability(device)
        if backend == "cuda" and (capability != (9, 0) or precision == "fp32"):
            return "the CUDA kernel runs on Hopper cards, in fp16 or fp8; use backend='triton'"
        if precision == "fp8" and capability < (8, 9):
            return "fp8 needs an Ada or Hopper card, or a later one"
        if capability < (8, 0):
            return "the GPU kernels need an Ampere card or a later one"
    return None


def _missing(backend: str) -> str | None:
    if backend == "cpu" and not has_cpu_kernels():
        return "the C++ kernels were not built; install a C++ compiler with OpenMP, then reinstall"
    if backend == "cuda":
        return triton_obstacle() or nvrtc_obstacle()
    return triton_obstacle() if backend == "triton" else None


def nvrtc_obstacle() -> str | None:
    try:
        import_module("ncsn_kernels.nvrtc").version()
    except (ImportError, RuntimeError) as error:
        return f"the CUDA kernel needs the packages cuda-bindings and nvidia-cuda-nvrtc ({error})"
    return None


def triton_obstacle() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if not interpreting():
        try:
            _ = import_module("triton").runtime.driver.active.utils  # compiles a C module, once
        except (RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
            return f"Triton cannot build its launcher, which needs gcc and Python.h ({error})"
    return None
