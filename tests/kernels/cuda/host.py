"""Runs the CUDA kernel's own source and launcher on the host, against a model of its PTX."""

import ctypes
import os
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch

from ncsn_kernels import fused_conv, nvrtc

MULTIPROCESSORS = 2
# A misaligned access or an index past an array's end stops the process, as it would stop a GPU.
OPTIONS = "-std=c++20 -O2 -fPIC -shared -fno-strict-aliasing -fno-gnu-unique -Wno-psabi"
OPTIONS += " -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"


class Faulted(RuntimeError):
    """The model saw the kernel do something that the hardware forbids, or saw it hang."""


@cache
def build(form, edit=None):
    """`edit` is (file, old text, new text), to plant a fault."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(nvrtc.SOURCES, folder, dirs_exist_ok=True)
        for file in ("ptx.cuh", "threads.h", "host.cpp"):
            shutil.copy(Path(__file__).with_name(file), folder)
        (folder / "form.cuh").write_text(form.header() + "\n")
        if edit:
            file, old, new = edit
            source = (folder / file).read_text()
            assert old in source
            (folder / file).write_text(source.replace(old, new))
        command = [os.environ.get("CXX", "c++"), *OPTIONS.split(), "host.cpp", "-o", "kernel.so"]
        subprocess.run(command, cwd=folder, check=True)
        launch = ctypes.CDLL(str(folder / "kernel.so")).launch
    launch.restype = ctypes.c_char_p
    return launch


def _encode_tensor_map(target, dtype, rank, start, sizes, strides, box, *_):
    assert not any([target.value % 64, *(n % 16 for n in (start.value, *strides))])
    packed = struct.pack("11Q5I", start.value, *sizes, 1, *strides, *box)
    ctypes.memmove(target, packed, len(packed))
    return 0


def _launch_kernel(config, launch, parameters, extra):
    if fault := launch(config.gridDimX, config.blockDimX, ctypes.c_void_p(parameters)):
        raise Faulted(fault.decode())
    return (0,)


def install(monkeypatch, edit=None):
    card = SimpleNamespace(multi_processor_count=MULTIPROCESSORS)
    libcuda = SimpleNamespace(cuTensorMapEncodeTiled=_encode_tensor_map)
    monkeypatch.setattr(fused_conv, "_libcuda", lambda: libcuda)
    monkeypatch.setattr(fused_conv, "_loaded", lambda form, device: build(form, edit))
    monkeypatch.setattr(fused_conv.driver, "cuLaunchKernelEx", _launch_kernel)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=0))
