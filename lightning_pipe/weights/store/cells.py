"""What the store knows of a tensor: the memory that it shows, and how to compute it from memory that all ranks know."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_pipe.operations import describe
from lightning_pipe.tree import replace_tensors
from lightning_pipe.weights.digests import digest_of

_BY_NAME = {Tensor.__pow__: "__pow__", Tensor.__ipow__: "__ipow__"}  # they do not pickle


@dataclass(eq=False)
class StoreCell:
    """One storage in the store: a weight, a gradient, or a *dependent*, which is copied or computed from those.

    All ranks know it by its `key`. A dependent has none until they have met and found that each has made it. Till then
    it is *fresh*, and its `recipe` lets the holder compute it for a rank that asks.
    """

    name: str
    holders: frozenset[int]  # pipeline ranks
    is_divided: bool = False  # among the tensor ranks
    leader: Any = None  # the slot of the weight that it moves with
    key: Any = None
    recipe: "Recipe | None" = None
    data: Tensor | None = None  # on the holders
    # While the ranks have diverged: this rank's version, on the host, and the version that the others still go by.
    private: Tensor | None = None
    before: tuple[int, Tensor] | None = None
    fetched: Callable[[], Tensor | None] | None = None  # a weak reference, so that ties are saved as ties
    handles: dict[int, "Handle"] = field(default_factory=dict)

    @property
    def is_known(self) -> bool:
        """Whether this rank can ask the holder for the data: by a shared id, or by the call that computes it."""
        return self.private is None and (self.key is not None or self.recipe is not None)

    @property
    def has_lost_its_weight(self) -> bool:
        """Whether only views of the weight are left, as when a `state_dict` outlasts its module."""
        return self.data is None and all(handle.slot is None for handle in self.handles.values())

    def tensors(self) -> list[tuple["Handle", Tensor]]:
        return [(handle, tensor) for handle in list(self.handles.values()) if (tensor := handle()) is not None]


class Handle(weakref.ref):
    """A weak reference to a script's tensor, with its storage in the store and the view operations that lead to it."""

    __slots__ = ("address", "cell", "kind", "path", "pinned", "slot")
    address: int
    cell: StoreCell
    path: tuple["Recipe", ...]
    kind: type | None  # its own class, while it has the store's
    slot: Hashable  # for a tensor of the module: a name that stays when `.data` is assigned
    pinned: Tensor | None  # memory whose address the program has been told

    def ref(self) -> "Ref":
        return Ref(self.cell.recipe or self.cell.key, self.path)


@dataclass(frozen=True, repr=False)
class Ref:
    """A reference to a tensor of the store that another rank can resolve, such as an argument of a recipe.

    `source` is a storage's id, a recipe, or None for what a view is taken of.
    """

    source: Any
    path: tuple["Recipe", ...] = ()

    def __repr__(self) -> str:
        return f"{self.source!r}{self.path!r}"


@dataclass(frozen=True, repr=False)
class Recipe:
    """A deferred torch call, which any holder of its arguments can run.

    A call, and which of its results is meant. With `writes`, it is the first argument, which is copied before.
    """

    function: Any
    args: tuple
    kwargs: dict[str, Any]
    index: int | None = None
    writes: bool = False
    depth: int = 1
    site: tuple[int, str] | None = None

    @cached_property
    def digest(self) -> str:
        """A hash that is the same on ranks that have made the same call, in the same line."""
        name = self.function if isinstance(self.function, str) else describe(self.function).name
        return digest_of((name, self.args, self.kwargs, self.index, self.site))[:16]  # it is shown in names

    def __repr__(self) -> str:
        return self.digest

    def run(self, find: Callable[[Ref], Tensor]) -> Any:
        args, kwargs = replace_tensors((self.args, self.kwargs), find, Ref)
        if self.writes:
            args = (args[0].clone(), *args[1:])
        if isinstance(self.function, str):
            result = getattr(args[0], self.function)
            result = result(*args[1:], **kwargs) if callable(result) else result
        else:
            result = self.function(*args, **kwargs)
        return args[0] if self.writes else result if self.index is None else result[self.index]


def portable(function: Any) -> Any:
    """The function in a form that pickles. An attribute of a tensor goes by its name."""
    return (
        describe(function).name
        if getattr(function, "__name__", None) == "__get__"
        else _BY_NAME.get(function, function)
    )


def without_indices(arguments: Any) -> Any:
    """The arguments with `cuda:N` made `cuda`, so that each rank reads a device as its own."""

    def general(item: Any) -> Any:
        return torch.device(torch.device(item).type) if str(item).startswith("cuda:") else item

    return replace_tensors(arguments, general, (torch.device, str))


def follow(path: tuple[Recipe, ...], tensor: Tensor) -> Tensor:
    for view in path:
        tensor = view.run(lambda _, base=tensor: base)  # type: ignore[misc]
    return tensor


class Evaluator:
    """Computes the tensors that references stand for, and runs each recorded call only once."""

    def __init__(self, data_of: Callable[[Hashable], Tensor]) -> None:
        self._data_of = data_of
        self._known: dict[int, tuple[Any, Tensor]] = {}

    def __call__(self, ref: Ref) -> Tensor:
        source = ref.source
        if id(source) not in self._known:
            self._known[id(source)] = source, source.run(self) if isinstance(source, Recipe) else self._data_of(source)
        return follow(ref.path, self._known[id(source)][1])
