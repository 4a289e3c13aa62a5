"""Build the CUDA kernel's source for the host, and stand it in for the `_cuda` module."""

import ctypes
import math
import platform
import shutil
from pathlib import Path

from tests.helpers import ROOT, run

HERE = Path(__file__).parent
SANITIZERS = {"address": "address,alignment", "thread": "thread"}


def build(folder, sanitizer=None, edit=None):
    """`edit` is (file, old, new), to plant a fault."""
    source = shutil.copytree(ROOT / "csrc", folder / "csrc") / "cuda"
    if edit:
        path, old, new = source / edit[0], *edit[1:]
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
    flags = ["-mf16c"] * (platform.machine() == "x86_64")
    if sanitizer:
        flags += [f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all"]
    includes = f"-I{HERE}", f"-I{source}"
    run(
        "c++",
        "-std=c++20",
        "-O1",
        "-fno-strict-aliasing",
        *flags,
        *includes,
        HERE / "host.cpp",
        "-o",
        folder / "host",
    )
    return folder / "host"


class Faulted(Exception):
    pass


def stand_in(program, folder):
    """Has the signature of `_cuda.conv`, and takes the same addresses."""

    def conv(
        product, device, stream, *, shape, outputs, dilation, circular, before, after, **addresses
    ):
        images, height, width, inputs = shape
        tiles, written = (
            math.ceil(height / 16) * math.ceil(width / 16),
            2 * images * height * width * outputs,
        )
        sizes = {
            "source": 2 * math.prod(shape),
            "weight": 2 * 9 * inputs * outputs,
            "affine": 4 * 2 * images * inputs,
            "bias": 4 * outputs,
            "statistics": 4 * 3 * images * tiles * outputs,
        }
        for name, address in addresses.items():
            size = sizes.get(name, written) if address else 0
            is_output = name in ("target", "statistics")
            (folder / name).write_bytes(
                b"\xff" * size if is_output else ctypes.string_at(address, size)
            )
        numbers = map(int, (product, *shape, outputs, dilation, circular, before, after))
        # ThreadSanitizer needs addresses where it expects them.
        done = run(
            "setarch",
            "-R",
            program,
            *numbers,
            cwd=folder,
            check=False,
            env={"TSAN_OPTIONS": "halt_on_error=1"},
        )
        if done.returncode:
            raise Faulted(done.stderr[:2000])
        for name in ("target", "statistics"):
            content = (folder / name).read_bytes()
            ctypes.memmove(addresses[name], content, len(content))

    return conv
