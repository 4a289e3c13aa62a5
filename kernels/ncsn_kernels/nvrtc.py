"""Compiles the CUDA kernel with NVRTC, which comes with PyTorch, and keeps it in Triton's cache."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from triton.runtime.cache import get_cache_manager

SOURCES = Path(__file__).with_name("cuda")
CACHED_NAME = "fused_conv.cubin"
OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++20", b"--ftz=true", b"-default-device"]


def checked(answer: tuple[Any, ...]) -> Any:
    """Unpack a cuda.bindings answer: raise if its status is an error, else return any result."""
    status, *results = answer
    if status:
        raise RuntimeError(f"CUDA error: {status.name}")
    return results[0] if results else None


def version() -> tuple[int, int]:
    """NVRTC's (major, minor) version. Raises RuntimeError if the library cannot be loaded."""
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


@cache
def machine_code(form_header: str) -> bytes:
    text = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    key = hashlib.sha256(repr((version(), OPTIONS, form_header, text)).encode())
    store = get_cache_manager(key.hexdigest())
    path = store.get_file(CACHED_NAME) or store.put(compile_form(form_header)[0], CACHED_NAME)
    return Path(path).read_bytes()


def compile_form(form_header: str) -> tuple[bytes, str]:
    """Compile the kernel with this `form.cuh`, and return its machine code and ptxas's report."""
    source, headers = (SOURCES / "conv.cu").read_bytes(), [form_header.encode()]
    program = checked(nvrtc.nvrtcCreateProgram(source, b"conv.cu", 1, headers, [b"form.cuh"]))
    try:
        options = [*OPTIONS, b"--ptxas-options=-v", b"--include-path=" + bytes(SOURCES)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        report = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        if failed:
            raise RuntimeError(f"NVRTC cannot compile the CUDA kernel:\n{report}")
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(checked(get_size(program)))
    checked(get_bytes(program, buffer))
    return bytes(buffer)
