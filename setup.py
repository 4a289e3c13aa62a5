"""Builds the CPU kernels with ninja. The package installs without them if that fails."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_namespace_packages, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"
CXX = f"{os.environ.get('CXX', 'c++')} -std=c++20 -O3 -fPIC -fvisibility=hidden -Wall"
CXX += f" {os.environ.get('CXXFLAGS', '')}"
PYTHON_HEADERS = pybind11.get_include(), sysconfig.get_path("include")
BINDINGS = f"{CXX} -Os " + shlex.join(f"-isystem{folder}" for folder in PYTHON_HEADERS)

# The CPU kernels are compiled once for each of these, and chosen at run time.
INSTRUCTION_SETS = {"baseline": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": "-march=x86-64-v3", "avx512": "-march=x86-64-v4"}

OPENMP, LINKING = "-fopenmp", "-fopenmp"
if sys.platform == "darwin":
    # Apple's compiler has OpenMP's pragmas but not its library. That comes with torch, and a second
    # copy would stop the process, so its names are left to be found at run time, as Python's are.
    OPENMP, LINKING = "-Xpreprocessor -fopenmp", "-undefined dynamic_lookup"


def cpu_recipe() -> dict[str, tuple[str, str]]:
    """Each object file's source and compiler."""
    compiler = f"{CXX} {OPENMP} -fno-math-errno -ffp-contract=fast"
    objects = {
        "bindings.o": ("cpu/bindings.cpp", f"{BINDINGS} {OPENMP}"),
        "network.o": ("cpu/network.cpp", compiler),
    }
    for name, flags in INSTRUCTION_SETS.items():
        objects[f"{name}.o"] = ("cpu/kernels.cpp", f"{compiler} {flags} -DNCSN_ISA={name}")
    return objects


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder = Path(self.build_temp, extension.name)
        folder.mkdir(parents=True, exist_ok=True)
        objects, linker = cpu_recipe(), f"{CXX} {LINKING}"
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file)
            writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", depfile="$out.d")
            writer.rule("link", "$tool -shared $in -o $out")
            for name, (source, compiler) in objects.items():
                writer.build(name, "compile", str(CSRC / source), variables={"tool": compiler})
            target = os.path.abspath(self.get_ext_fullpath(extension.name))
            writer.build(target, "link", list(objects), variables={"tool": linker})
        if subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", folder]).returncode:
            raise CompileError("ncsn_fast will run without it")


setup(
    packages=[*find_namespace_packages(include=["ncsn_fast*"]), *find_packages("kernels")],
    package_dir={"ncsn_kernels": "kernels/ncsn_kernels"},
    ext_modules=[Extension("ncsn_kernels._cpu", sources=[], optional=True)],
    cmdclass={"build_ext": NinjaBuild},
)
