"""The store's records: a cell for each storage, a handle for each tensor, and the recipes that compute dependents."""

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
    """The store's record of one storage: that of a weight, a gradient or a dependent.

    All ranks know it by its `key`. A new dependent is *fresh*: it has only a `recipe`, and gets a key at the next write
    or the end of the hook, if all ranks have made it.
    """

    name: str
    holders: frozenset[int]  # pipeline ranks
    is_divided: bool = False  # among the tensor ranks
    leader: Any = None  # the `weight_id` of the weight that it moves with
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
        """Whether this rank can ask the holder for this storage's data.

        It can if the cell has a key or a recipe, and this rank keeps no private version of the value.
        """
        return self.private is None and (self.key is not None or self.recipe is not None)

    @property
    def has_lost_its_weight(self) -> bool:
        """Whether no module's tensor uses this storage any more and the cell has no `data`, so that only views have it.

        That happens when a `state_dict` outlasts its module.
        """
        return self.data is None and all(handle.weight_id is None for handle in self.handles.values())

    def tensors(self) -> list[tuple["Handle", Tensor]]:
        return [(handle, tensor) for handle in list(self.handles.values()) if (tensor := handle()) is not None]


class Handle(weakref.ref):
    """The store's weak reference to one tensor, with its cell, and the `path` of view operations that lead to it."""

    __slots__ = ("address", "cell", "kind", "path", "pinned", "weight_id")
    address: int
    cell: StoreCell
    path: tuple["Recipe", ...]
    kind: type | None  # its own class, while it has the store's
    weight_id: Hashable  # (module's number, name) for a module's own tensor, also after `.data` is assigned
    pinned: Tensor | None  # memory whose address the program has been told

    def ref(self) -> "Ref":
        return Ref(self.cell.recipe or self.cell.key, self.path)


@dataclass(frozen=True, repr=False)
class Ref:
    """A picklable reference to a tensor of the store, which its holder can resolve.

    `source` is a cell's key or a recipe, and `path` the view operations to apply to that, in order.
    In the arguments of such an operation, `Ref(None)` stands for the tensor being viewed.
    """

    source: Any
    path: tuple["Recipe", ...] = ()

    def __repr__(self) -> str:
        return f"{self.source!r}{self.path!r}"


@dataclass(frozen=True, repr=False)
class Recipe:
    """A recorded torch call, such as `weight.clone()`, whose arguments are `Ref`s, so that their holder can run it.

    `index` picks one of several results. With `writes` it is an in-place call, and runs on a copy of its first
    argument.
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
        """A hash of the call and its line in the script, by which ranks tell that they have made the same dependent."""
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
    """A torch function in a form that pickles: itself, or its name if it is a property such as `Tensor.T`, or `**`."""
    return (
        describe(function).name
        if getattr(function, "__name__", None) == "__get__"
        else _BY_NAME.get(function, function)
    )


def without_indices(arguments: Any) -> Any:
    """A call's arguments with each `cuda:N` changed to `cuda`, so that the rank that runs it uses its own GPU."""

    def general(item: Any) -> Any:
        return torch.device(torch.device(item).type) if str(item).startswith("cuda:") else item

    return replace_tensors(arguments, general, (torch.device, str))


def follow(path: tuple[Recipe, ...], tensor: Tensor) -> Tensor:
    for view in path:
        tensor = view.run(lambda _, base=tensor: base)  # type: ignore[misc]
    return tensor


class Evaluator:
    """Turns references (`Ref`s) to the store's tensors into data, by running their recipes, each once, and views.

    `data_of` gives the data of a stored tensor from its cell's key.
    """

    def __init__(self, data_of: Callable[[Hashable], Tensor]) -> None:
        self._data_of = data_of
        self._known: dict[int, tuple[Any, Tensor]] = {}

    def __call__(self, ref: Ref) -> Tensor:
        source = ref.source
        if id(source) not in self._known:
            self._known[id(source)] = source, source.run(self) if isinstance(source, Recipe) else self._data_of(source)
        return follow(ref.path, self._known[id(source)][1])
