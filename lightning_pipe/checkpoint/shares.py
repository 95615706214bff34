"""Decides which rank writes what in a checkpoint: each lists the state that it has, and each box gets one writer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.tensor import DTensor

from lightning_pipe.checkpoint import embedded
from lightning_pipe.checkpoint.manifest import Chunk, Record
from lightning_pipe.checkpoint.names import by_position, is_torch_layout
from lightning_pipe.compat.serialization import is_extra_state
from lightning_pipe.errors import PipeError
from lightning_pipe.tree import Path, addressed, show, with_values

_SHARDED = ("state_dict", "optimizer_states")
_WORTH_SPREADING = 1 << 16  # bytes; a smaller box comes from the first rank that has it


class Box(NamedTuple):
    """The position and size of a box that a rank can write, in the tensor at `path` of the checkpoint dict.

    It covers the whole tensor, unless that is a DTensor or a `LocalShard`.
    """

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class LocalShard:
    """What a rank puts in the checkpoint dict for a tensor of which it has only a shard, such as optimizer state.

    `data` is the shard, which begins at `offsets` in a whole tensor of `shape`.
    """

    data: Tensor
    shape: tuple[int, ...]
    offsets: tuple[int, ...]


@dataclass
class Offer:
    """One rank's list of the checkpoint state that it could write, from which the writers are chosen."""

    objects: dict[Path, Any] = field(default_factory=dict)  # what rank 0 may lack, with None for its tensors
    boxes: list[Box] = field(default_factory=list)
    aliases: dict[Path, Path] = field(default_factory=dict)
    absent: list[Path] = field(default_factory=list)  # tensors on the meta device
    kept: set[Path] = field(default_factory=set)  # tensors that rank 0 pickles along with the rest


def _is_dense(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return isinstance(value, LocalShard)
    plain = type(value) in (Tensor, nn.Parameter, DTensor)
    return value.is_meta or (plain and value.layout is torch.strided and not value.is_quantized)


def make_offer(checkpoint: dict[str, Any], rank: int) -> tuple[Offer, dict[Box, Tensor]]:
    """List the checkpoint state that this rank could write. Returns that list, and the data of each box in it."""
    offer, tensors, shards = Offer(), {}, {}
    foreign: dict[Path, Any] = {(embedded.PLACEHOLDERS,): None}
    for path, value, is_own in _per_stage_values(checkpoint):
        if is_own:
            offer.objects[path] = with_values(
                value, {inner: None for inner, leaf in addressed(value) if _is_dense(leaf)}
            )
        else:
            foreign[path] = None
    first_paths: dict[tuple, Path] = {}
    for path, value in addressed(with_values(checkpoint, foreign)):
        if not _is_dense(value):
            continue
        if isinstance(value, LocalShard):
            shards[Box(path, value.data.dtype, value.shape, value.offsets, tuple(value.data.shape))] = value.data
        elif value.is_meta:
            offer.absent.append(path)
        elif rank == 0 and _is_pickled(path, value):
            offer.kept.add(path)
        elif _is_weight(path) and (first := first_paths.setdefault(_memory(value) or path, path)) != path:
            offer.aliases[path] = first
        else:
            tensors[path] = value.detach()
    data = dict(_local_boxes(tensors)) | shards
    offer.boxes = list(data)
    return offer, data


def _is_pickled(path: Path, tensor: Tensor) -> bool:
    """Whether a checkpoint's tensor is pickled by rank 0 instead of written as raw bytes.

    It is if it is small, of a subclass or requires gradients, unless it is a weight, optimizer state or a DTensor.
    """
    if path[0] in (*_SHARDED, embedded.WEIGHTS) or isinstance(tensor, DTensor):
        return False
    return tensor.nbytes < _WORTH_SPREADING or type(tensor) is not Tensor or tensor.requires_grad


def _is_weight(path: Path) -> bool:
    return len(path) == 2 and path[0] in ("state_dict", embedded.WEIGHTS) and not is_extra_state(path[1])


def _memory(tensor: Tensor) -> tuple | None:
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return (local.data_ptr(), local.device, local.dtype, local.shape, local.stride()) if local.numel() else None


def _per_stage_values(checkpoint: dict[str, Any]) -> Iterator[tuple[Path, Any, bool]]:
    """Yield the checkpoint's values that rank 0 may lack, such as a module's extra state or a weight's optimizer state.

    Each comes as its path in the dict, the value, and whether this rank's copy is up to date, as it is where the module
    runs. Those copies are sent to rank 0, without their dense tensors, to be pickled.
    """
    state_dict = checkpoint.get("state_dict", {})
    held: dict[str, bool] = defaultdict(bool)
    for name, value in state_dict.items():
        if isinstance(value, Tensor) and not is_extra_state(name):
            for prefix in _prefixes(name):
                held[prefix] |= not value.is_meta
    for name, value in state_dict.items():
        if is_extra_state(name) or not isinstance(value, Tensor):
            # A module's attributes change only where it runs, and that is where the weights around it are.
            yield ("state_dict", name), value, next((held[each] for each in _prefixes(name) if each in held), True)
        elif not _is_dense(value):
            yield ("state_dict", name), value, True
    for index, saved in enumerate(checkpoint.get("optimizer_states") or ()):
        for name, state in saved["state"].items() if is_torch_layout(saved) else ():
            yield ("optimizer_states", index, "state", name), state, True


def _prefixes(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _local_boxes(tensors: dict[Path, Tensor]) -> Iterator[tuple[Box, Tensor]]:
    paths = list(tensors)
    planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({str(index): tensors[path] for index, path in enumerate(paths)})
    for item in planner.create_local_plan().items:
        found, data = item.tensor_data, planner.resolve_data(item)
        assert found is not None
        assert isinstance(data, Tensor)
        extent = tuple(found.chunk.offsets), tuple(found.chunk.sizes)
        yield Box(paths[int(item.index.fqn)], data.dtype, tuple(found.size), *extent), data


class Shares:
    """Assigns each box of a checkpoint's tensors to one rank to write, balancing bytes among ranks that have a copy.

    `boxes` lists what each rank writes. The ranks are sent only `writers`, which has the exceptions to "write all that
    you have": the writer of each box that several ranks have, and None for a box that is not needed.
    """

    def __init__(self, offers: list[Offer]) -> None:
        self.aliases = {alias: first for offer in offers for alias, first in offer.aliases.items()}
        self._objects = {path: value for offer in reversed(offers) for path, value in offer.objects.items()}
        holders: dict[Box, list[int]] = defaultdict(list)
        kinds: dict[Path, tuple] = {}
        self.writers: dict[Box, int | None] = {}
        for rank, offer in enumerate(offers):
            for box in offer.boxes:
                kind = (box.dtype, box.shape)
                is_wanted = box.path not in offers[0].kept and box.path not in self.aliases
                # State that differs from rank to rank, such as a list of predictions, is the first rank's.
                if is_wanted and kinds.setdefault(box.path, kind) == kind:
                    holders[box].append(rank)
                else:
                    self.writers[box] = None
        self._paths = [*kinds, *self.aliases]
        found = offers[0].kept.union(self._paths, self._objects)
        if lost := [path for offer in offers for path in offer.absent if path not in found]:
            raise PipeError(
                f"No rank has the data of `{show(lost[0])}`. If a hook computes it from the weights of several "
                "stages, leave it out of the checkpoint and compute it from an exported one."
            )
        loads = [0] * len(offers)
        for box, ranks in sorted(holders.items(), key=lambda item: len(item[1])):
            is_spread = box.nbytes >= _WORTH_SPREADING and box.path[0] in _SHARDED
            writer = min(ranks, key=loads.__getitem__) if is_spread else ranks[0]
            loads[writer] += box.nbytes
            if len(ranks) > 1:
                self.writers[box] = writer
        self.boxes = [
            [box for box in offer.boxes if self.writers.get(box, rank) == rank] for rank, offer in enumerate(offers)
        ]

    def records(self) -> dict[Path, Record]:
        """A manifest entry for each tensor to be written, by its path in the checkpoint dict, without positions yet."""
        records: dict[Path, Record] = {}
        for box in (box for own in self.boxes for box in own):
            record = records.setdefault(box.path, Record([box.path], box.dtype, box.shape, []))
            record.chunks.append(Chunk(box.offsets, box.sizes, "", 0, 0))
        for alias, first in self.aliases.items():
            records[first].paths.append(alias)
        for record in records.values():
            record.check()
            record.chunks.clear()
        return records

    def remainder(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """The part of a checkpoint that rank 0 pickles: the dict with None for each tensor written as raw bytes.

        Non-tensor values that only other ranks have, such as a module's extra state, are merged in.
        """
        return with_values(with_values(checkpoint, self._objects), dict.fromkeys(self._paths))


def assembled(remainder: dict[str, Any], tensors: Iterable[tuple[Record, Tensor]]) -> dict[str, Any]:
    """Put tensors back into a checkpoint dict that was pickled without them, giving what one device would save."""
    checkpoint = embedded.restored(with_values(remainder, {path: each for one, each in tensors for path in one.paths}))
    if states := checkpoint.get("optimizer_states"):
        checkpoint["optimizer_states"] = [by_position(each) if is_torch_layout(each) else each for each in states]
    return checkpoint
