"""The number that `tensor.item()` gives inside a step. It remembers its tensor, so `total += loss.item()` is followed.

Arithmetic on it is done on the tensor. Any other use reads the tensor, which a witness then sees.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class ReadNumber:
    tensor: Tensor

    def plain(self) -> Any:
        """The bare number, for a use that nothing follows."""
        return self.tensor.reshape(()).tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.pos, (self.plain(),)

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)


class ReadFloat(ReadNumber, float):
    pass


class ReadInt(ReadNumber, int):
    pass


def reading_of(number: Any, tensor: Tensor) -> Any:
    if type(number) not in (float, int):
        return number
    reading = ReadFloat(number) if isinstance(number, float) else ReadInt(number)
    reading.tensor = tensor
    return reading


def bare(reading: ReadNumber) -> Any:
    """The number, without telling any witness."""
    return float.__float__(reading) if isinstance(reading, float) else int.__int__(reading)  # type: ignore[arg-type]


def _calculated(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[Any, Any], Any]:
    def calculate(self: ReadNumber, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented if isinstance(other, Tensor) else _read(function, is_reflected)(self, other)
        is_whole = isinstance(self, int) and isinstance(other, int) and function not in (operator.truediv, operator.pow)
        operands = [
            each.tensor.detach().reshape(()).to(torch.int64 if is_whole else torch.float64)
            if isinstance(each, ReadNumber)
            else each
            for each in (self, other)
        ]
        return function(*(operands[::-1] if is_reflected else operands)).item()

    return calculate


def _read(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def read(*given: Any) -> Any:
        numbers = [each.plain() if isinstance(each, ReadNumber) else each for each in given]
        return function(*(numbers[::-1] if is_reflected else numbers))

    return read


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(ReadNumber, f"__{_name}__", _calculated(getattr(operator, _name), False))
    setattr(ReadNumber, f"__r{_name}__", _calculated(getattr(operator, _name), True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(ReadNumber, f"__{_name}__", _calculated(getattr(operator, _name), False))
for _name in ("floordiv", "mod"):
    setattr(ReadNumber, f"__{_name}__", _read(getattr(operator, _name)))
    setattr(ReadNumber, f"__r{_name}__", _read(getattr(operator, _name), True))
for _use in (abs, bool, float, hash, int, repr, round, str, operator.neg):
    setattr(ReadNumber, f"__{_use.__name__}__", _read(_use))
