"""What each tensor of a microbatch's step is, in terms of the whole batch."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pipe.rows.doubt import Site
from lightning_pipe.rows.formulas import Given, Node, Share
from lightning_pipe.rows.rules import Dims


class Role(Enum):
    FIXED = "does not depend on the rows"
    ROWS = "is this microbatch's slice of the whole batch's tensor"
    TOTAL = "depends on the batch alone, and was given the whole batch's value"
    DERIVED = "is not what the whole batch would give, but has a formula for that"
    LOST = "has no known relation to the whole batch"


class Selection(NamedTuple):
    """Of rows from which a mask has picked elements: how many in this microbatch, and in the batch."""

    size: int
    total: Node
    is_known: bool  # before any backward pass


@dataclass(slots=True)
class Tag:
    kind: Role
    dims: Dims = ()
    node: Node | None = None  # for rows, only if they depend on the batch alone
    # Why the tensor is neither rows nor linear in sums over them. The loss must be the latter.
    bent: tuple[str, Site] | None = None
    # Its mean over the microbatches, by their rows, is the whole batch's value.
    as_is: bool = True
    adds: bool = False  # a total that more replicas would make larger
    only_sized: bool = False  # it depends on nothing but the count of rows
    has_data_shape: bool = False
    selection: Selection | None = None


class _Entry(weakref.ref):
    __slots__ = ("family", "holder", "is_lasting", "tag")
    tag: Tag
    family: list["_Entry"] | None  # those that share its memory
    holder: Callable[[], Given | Share | None] | None  # the node that refers to the tensor
    is_lasting: bool  # its memory was there before the step


FIXED = Tag(Role.FIXED)


class Tags:
    """A tensor without a tag was there before the step. No tag keeps its own tensor alive longer than the step."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def __getitem__(self, tensor: Tensor) -> Tag:
        entry = self._entries.get(id(tensor))
        return FIXED if entry is None else entry.tag

    def clear(self) -> None:
        for entry in list(self._entries.values()):
            entry.tag, entry.family = FIXED, None
        self._entries.clear()

    def add(self, tensor: Tensor, tag: Tag, view_of: Tensor | None = None, is_lasting: bool = False) -> _Entry:
        entry = self._entries[id(tensor)] = _Entry(tensor, partial(_forget, self._entries, id(tensor)))
        entry.tag, entry.family, entry.holder, entry.is_lasting = tag, None, None, is_lasting
        if view_of is not None:
            if (base := self._entries.get(id(view_of))) is None or base.is_lasting:
                entry.is_lasting = True
            else:
                entry.family = base.family = base.family or [base]
                entry.family.append(entry)
        return entry

    def is_lasting(self, tensor: Tensor) -> bool:
        entry = self._entries.get(id(tensor))
        return entry is None or entry.is_lasting

    def holder(self, tensor: Tensor, make: Callable[[], Given | Share]) -> Node:
        """The one node that refers to the tensor as it is now."""
        entry = self._entries.get(id(tensor))
        if entry is not None and entry.holder is not None and (node := entry.holder()) is not None:
            return node
        node = make()
        if entry is not None:
            entry.holder = weakref.ref(node)
        return node

    def before_write(self, tensor: Tensor, copy: Callable[[Tensor], Tensor]) -> None:
        """Give a copy to each node that refers to the memory."""
        for entry in self._sharing(tensor):
            if entry.holder is not None and (node := entry.holder()) is not None:
                node.value = copy(node.value)
            entry.holder = None

    def after_write(self, tensor: Tensor, tag: Tag, site: Site) -> None:
        for entry in self._sharing(tensor):
            if entry() is tensor:
                entry.tag = tag
            elif entry.tag.kind is tag.kind is Role.ROWS:
                entry.tag = Tag(Role.ROWS, entry.tag.dims, selection=entry.tag.selection)
            elif not entry.tag.kind is tag.kind is Role.FIXED:
                entry.tag = Tag(Role.LOST, bent=("a tensor is changed through another view of it", site))

    def _sharing(self, tensor: Tensor) -> list[_Entry]:
        if (entry := self._entries.get(id(tensor))) is None:
            return []
        if entry.family is not None:
            entry.family[:] = [each for each in entry.family if each() is not None]
        return entry.family or [entry]


def _forget(entries: dict[int, _Entry], address: int, entry: Any) -> None:
    entry.tag = FIXED
    entries.pop(address, None)
