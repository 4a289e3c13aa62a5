"""Builds the native kernels with ninja. Without a compiler the package installs without them."""

import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_namespace_packages, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"
FLAGS = "-std=c++20 -O3 -fPIC -fopenmp -fvisibility=hidden -fno-math-errno -ffp-contract=fast -Wall"

# The kernels are compiled once for each of these, and chosen at run time.
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": "-march=x86-64-v3", "avx512": "-march=x86-64-v4"}


def cpu_objects() -> dict[str, tuple[str, str]]:
    """Object file -> (source, its own flags)."""
    includes = (pybind11.get_include(), sysconfig.get_path("include"))
    bindings = "-Os " + shlex.join(f"-isystem{folder}" for folder in includes)
    objects = {"bindings.o": ("bindings.cpp", bindings), "network.o": ("network.cpp", "")}
    for name, flags in INSTRUCTION_SETS.items():
        objects[f"{name}.o"] = ("kernels.cpp", f"{flags} -DNCSN_ISA={name}")
    return objects


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(extension.name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        compiler = f"{os.environ.get('CXX', 'c++')} {FLAGS} {os.environ.get('CXXFLAGS', '')}"
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file)
            writer.rule("compile", f"{compiler} $flags -MD -MF $out.d -c $in -o $out", depfile="$out.d")
            writer.rule("link", f"{compiler} -shared $in -o $out")
            objects = cpu_objects()
            for name, (source, flags) in objects.items():
                writer.build(name, "compile", str(CSRC / "cpu" / source), variables={"flags": flags})
            writer.build(str(target), "link", list(objects))
        if subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder], check=False).returncode:
            raise CompileError("it needs a C++20 compiler with OpenMP; the torch back end will run")


setup(
    packages=[*find_namespace_packages(include=["ncsn_fast*"]), *find_packages("kernels")],
    package_dir={"ncsn_kernels": "kernels/ncsn_kernels"},
    ext_modules=[Extension("ncsn_kernels._cpu", sources=[], optional=True)],
    cmdclass={"build_ext": NinjaBuild},
)
