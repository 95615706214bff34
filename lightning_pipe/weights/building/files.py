"""Makes safetensors files return deferred weights, so that `from_pretrained` reads only what a rank will hold."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lightning_pipe.patching import replaced
from lightning_pipe.weights.building.deferred import SMALL, made_by

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8}
_open: Any = safe_open.__new__  # which leaves out `__init__`
_get_tensor, _get_slice = safe_open.get_tensor, safe_open.get_slice


@dataclass(frozen=True)
class _Read:
    """Reads a tensor from a safetensors file when a deferred weight is replayed. It keeps the file open until then.

    Its `repr` has the path, size and time of the file, by which ranks tell that they would read the same.
    """

    path: str
    size: int
    modified: int
    file: Any = field(repr=False)

    def __call__(self, key: str) -> Tensor:
        return _get_tensor(self.file, key)


class _LazySlice:
    """A stand-in for the result of safetensors' `get_slice`. Indexing it gives a deferred weight, and reads nothing."""

    def __init__(self, stored: Any, whole: Tensor) -> None:
        self.get_shape, self.get_dtype, self._whole = stored.get_shape, stored.get_dtype, whole

    def __getitem__(self, index: Any) -> Tensor:
        return self._whole[index].clone(memory_format=torch.contiguous_format)


@contextmanager
def reading_later() -> Iterator[None]:
    """A context in which the tensors that this thread takes from safetensors files are deferred weights.

    It patches the methods of `safe_open`, since libraries have imported that class by name.
    """
    reads: dict[int, _Read] = {}
    builder = threading.get_ident()

    def note(opened: Any, filename: Any, framework: str, device: Any = "cpu", **_: Any) -> None:
        reads.pop(id(opened), None)
        if threading.get_ident() == builder and framework in ("pt", "torch", "pytorch") and str(device) == "cpu":
            # Pages of a mapped file would count as this process's memory.
            file, status = _open(safe_open, filename, "pt", backend="pread"), os.stat(filename)
            reads.pop(id(file), None)
            reads[id(opened)] = _Read(os.path.realpath(filename), status.st_size, status.st_mtime_ns, file)

    def deferred(opened: Any, key: str) -> Tensor | None:
        stored = _get_slice(opened, key)
        shape, dtype = stored.get_shape(), _DTYPES.get(stored.get_dtype())
        if id(opened) not in reads or dtype is None or math.prod(shape) < SMALL:
            return None
        return made_by(reads[id(opened)], (key,), shape, dtype)

    def get_tensor(opened: Any, name: str) -> Tensor:
        return _get_tensor(opened, name) if (whole := deferred(opened, name)) is None else whole

    def get_slice(opened: Any, name: str) -> Any:
        stored = _get_slice(opened, name)
        return stored if (whole := deferred(opened, name)) is None else _LazySlice(stored, whole)

    def get_tensors(opened: Any) -> dict[str, Tensor]:
        return {key: get_tensor(opened, key) for key in opened.offset_keys()}

    methods = {"__init__": note, "get_tensor": get_tensor, "get_slice": get_slice, "get_tensors": get_tensors}
    with ExitStack() as stack:
        for name, method in methods.items():
            with suppress(TypeError):  # a release whose class cannot be changed reads at once
                stack.enter_context(replaced(safe_open, name, method))
        yield
