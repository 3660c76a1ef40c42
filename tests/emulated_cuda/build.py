"""Compiles shim.cpp on first use, once for each torch and Python. That takes half a minute."""

import hashlib
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("shim.cpp")


def why_unavailable():
    """What keeps this machine from building it, or None."""
    if sys.platform != "linux":
        return "the emulated card needs Linux"
    if not shutil.which("g++"):
        return "the emulated card needs g++"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "the emulated card needs Python's headers (python3-dev)"
    return None


def build():
    """Returns the library."""
    root = Path(torch.__file__).parent
    key = hashlib.sha256(f"{root} {torch.__version__} {sys.version} {SOURCE.read_text()}".encode()).hexdigest()
    library = SOURCE.parent / "build" / f"{key[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):  # Several test workers may ask at once.
        if not library.exists():
            _compile(root, library)
    return library


def load_shim():
    spec = importlib.util.spec_from_file_location("shim", build())
    shim = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(shim)
    return shim


def _compile(root, library):
    if reason := why_unavailable():
        raise RuntimeError(reason)
    unfinished = library.with_suffix(".tmp")
    includes = [root / "include", root / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    command = ["g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", SOURCE, "-o", unfinished]
    command += [f"-I{folder}" for folder in includes]
    command += [f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(command, check=True)
    unfinished.rename(library)


if __name__ == "__main__":
    build()
