"""Compiles the simulated device, once for each source and build of torch. It does not import torch."""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path


def library() -> Path:
    source, folder = Path(__file__).with_name("fakecuda.cpp"), Path(importlib.util.find_spec("torch").origin).parent
    key = hashlib.sha256(source.read_bytes() + f"{folder} {importlib.metadata.version('torch')}".encode())
    cache = Path(os.environ.get("FAKECUDA_CACHE") or Path.home() / ".cache" / "fakecuda")
    built = cache / f"fakecuda-{key.hexdigest()[:16]}.so"
    if not built.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{folder}/include"]
        linker = [f"-L{folder}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{folder}/lib"]
        subprocess.run([*compiler, source, *linker, "-o", partial], check=True)
        partial.replace(built)
    return built
