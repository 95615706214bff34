"""Serializes an object with tensors into a frame, the bytes of one message: its sizes, a pickle and raw tensor data."""

import ctypes
import io
import pickle
import struct
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

PREFIX = struct.Struct("<QQ?7x")  # the size of the frame and of the pickle in it, and whether it is bare

# Makes a tensor whose bytes travel outside the frame, from its shape, strides and dtype.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


class Pinned(NamedTuple):
    """Wraps a value to be sent, so that a receiver with a GPU puts its CPU tensors in pinned memory.

    That also applies to any tensors that follow the value in the same message.
    """

    value: Any


class Buffer:
    """A reusable block of CPU memory that holds one serialized message while it is sent or received."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.array = np.empty(capacity, np.uint8)
        self.view = self.array.data
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))

    @cached_property
    def tensor(self) -> Tensor:
        return torch.from_numpy(self.array)

    @property
    def frame_size(self) -> int:
        return PREFIX.unpack_from(self.view)[0]

    def first_bytes(self, size: int) -> Tensor:
        return torch.from_numpy(self.array[:size])


def as_bytes(tensor: Tensor) -> Tensor:
    """A dense tensor's memory as a flat uint8 view. Every backend can send bytes, while each lacks some dtypes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _dense(tensor: Tensor) -> Tensor:
    """The tensor with its elements in one block of memory without gaps, copied only if need be."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not (tensor.is_contiguous() or _is_dense(tensor)):
        return tensor.contiguous()
    # The bytes are copied by address, so they must exist.
    if tensor.untyped_storage().nbytes() < tensor.nbytes:
        raise ValueError(f"the storage of a tensor of shape {tuple(tensor.shape)} has been freed")
    if not tensor.data_ptr() and tensor.numel():  # autograd's zero tensors have no memory
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor


def _pickles_like_a_tensor(kind: type[Tensor]) -> bool:
    methods = ("__torch_dispatch__", "__reduce_ex__", "__getstate__", "__setstate__")
    return not hasattr(kind, "__slots__") and all(getattr(kind, name) is getattr(Tensor, name) for name in methods)


def _tensor(*description: Any) -> Tensor:
    """Stands for a tensor in a message's pickle, and is never called: `_Decoder` swaps it for a `_TensorReader`."""
    raise pickle.UnpicklingError("this pickle is only readable as part of its frame")


def _dress(tensor: Tensor, kind: type[Tensor], requires_grad: bool, attributes: dict[str, Any]) -> Tensor:
    tensor = tensor.as_subclass(kind)
    tensor.__dict__.update(attributes)
    tensor.requires_grad = requires_grad
    return tensor


def _is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def is_bare(tensor: Tensor) -> bool:
    """Whether shape, strides, dtype and data describe a tensor fully: no subclass, attribute or `requires_grad`."""
    return type(tensor) is Tensor and not tensor.requires_grad and not tensor.__dict__ and _is_strided(tensor)


class _TensorPickler(pickle.Pickler):
    """A pickler that writes only each tensor's shape, strides and dtype, so that its data can be sent as raw bytes."""

    describe: Callable[[Tensor], tuple[Any, ...]]

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if not issubclass(kind, Tensor) or not (kind is Tensor or _pickles_like_a_tensor(kind)):
            return NotImplemented
        if not _is_strided(obj):
            return NotImplemented  # torch takes these apart into plain tensors, which come back here
        if kind is not Tensor or obj.requires_grad or obj.__dict__:
            return _dress, (obj.as_subclass(Tensor).detach(), kind, obj.requires_grad, obj.__dict__)
        return _tensor, self.describe(obj)


class Encoded:
    """An object serialized for sending: its pickle and its tensors' bytes, which `write` puts in a buffer.

    Tensors whose ids are in `apart` are left out and listed in `payloads`, to be sent by NCCL. `bare` is a fast path
    for an object without tensors and a list of plain tensors beside it: `decode` then returns that pair.
    """

    def __init__(self, obj: Any, apart: Container[int] = (), bare: Sequence[Tensor] | None = None) -> None:
        self.payloads: list[Tensor] = []
        self._apart = apart
        self._inline: list[Tensor] = []
        self._inline_size = 0
        self._is_bare = bare is not None
        if bare is None:
            pickler = _TensorPickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
            pickler.describe = self._describe
            pickler.dump(obj)
            self._pickle = file.getvalue()
        else:
            self._pickle = pickle.dumps((obj, *map(self._describe, bare)), pickle.HIGHEST_PROTOCOL)
        self.size = PREFIX.size + len(self._pickle) + self._inline_size

    def _describe(self, original: Tensor) -> tuple[Any, ...]:
        tensor, offset, device_type = _dense(original), None, None
        if id(original) in self._apart:
            if tensor.numel():
                self.payloads.append(as_bytes(tensor))
        else:
            if not tensor.is_cpu:
                tensor, device_type = tensor.cpu(), tensor.device.type
            offset = self._inline_size
            self._inline.append(tensor)
            self._inline_size += tensor.nbytes
        return tuple(tensor.shape), tensor.stride(), str(tensor.dtype).removeprefix("torch."), offset, device_type

    def write(self, buffer: Buffer) -> None:
        end = PREFIX.size + len(self._pickle)
        PREFIX.pack_into(buffer.view, 0, self.size, len(self._pickle), self._is_bare)
        buffer.view[PREFIX.size : end] = self._pickle
        for tensor in self._inline:
            size = tensor.nbytes
            ctypes.memmove(buffer.address + end, tensor.data_ptr(), size)
            end += size


class _TensorReader:
    """Rebuilds a received message's tensors from their shapes, strides and dtypes.

    Each is copied from the message's bytes, or if its data is sent separately over NCCL, comes from a callback.
    """

    def __init__(self, address: int, device: torch.device, allocate: Allocator | None) -> None:
        self._address, self._device, self._allocate = address, device, allocate
        self.pins = False

    def __call__(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, offset: int | None, device_type: str | None
    ) -> Tensor:
        if offset is None:
            assert self._allocate is not None
            return self._allocate(shape, strides, getattr(torch, dtype))
        pins = self.pins and self._device.type == "cuda"
        tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu", pin_memory=pins)
        ctypes.memmove(tensor.data_ptr(), self._address + offset, tensor.nbytes)
        if device_type is None:
            return tensor
        device = self._device if self._device.type == device_type else torch.device(device_type)
        return tensor.to(device, non_blocking=device_type == "cuda")


class _Decoder(pickle.Unpickler):
    """The unpickler for received messages, whose pickles only describe their tensors. A `_TensorReader` makes those."""

    tensor: _TensorReader  # not a method: the pickle's memo would hold it, and with it every tensor, in a cycle

    def find_class(self, module: str, name: str) -> Any:
        if name == Pinned.__name__ and module == __name__:  # a pickle names a class before the fields of its object
            self.tensor.pins = True
        return self.tensor if name == "_tensor" and module == __name__ else super().find_class(module, name)


def encode(obj: Any) -> Buffer:
    """Serialize an object, with the tensors in it, into a new buffer of exactly the message's size."""
    encoded = Encoded(obj)
    encoded.write(buffer := Buffer(encoded.size))
    return buffer


def decode(buffer: Buffer, device: torch.device, allocate: Allocator | None = None) -> Any:
    """Deserialize the message in a receive buffer. The result shares no memory with the buffer.

    GPU tensors land on `device`. `allocate` makes, and starts receiving, those whose data is sent separately.
    """
    _, size, is_bare = PREFIX.unpack_from(buffer.view)
    data = buffer.view[PREFIX.size : PREFIX.size + size]
    reader = _TensorReader(buffer.address + PREFIX.size + size, device, allocate)
    if is_bare:
        obj, *descriptions = pickle.loads(data)
        return obj, list(starmap(reader, descriptions))
    decoder = _Decoder(io.BytesIO(data))
    decoder.tensor = reader
    return decoder.load()
