"""Every rank runs the step, so all must agree on each pass: on its graph, and on the constants in it.

Ranks whose steps read different values send each other the nodes that they alone have.
"""

import io
import pickle
import zlib
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from enum import IntEnum
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lightning_pipe.capture.pending import compact
from lightning_pipe.capture.recorder import Recorder, constant
from lightning_pipe.comm import Topology
from lightning_pipe.comm.codec import as_bytes
from lightning_pipe.compat import internals
from lightning_pipe.graph.ir import Form, Node, Value, ancestors, digest
from lightning_pipe.graph.job import Job

_LARGEST_COMPARED_BATCH = 1 << 20  # bytes. A larger tensor of the batch is believed to be as its reader sent it.


class Purpose(IntEnum):
    """Why a rank has come to an exchange."""

    READ = 0
    BACKWARD = 1
    UPDATE = 2
    END = 3
    PROBE = 4
    COLLECTIVE = 5
    GRADIENTS = 6


class Request(NamedTuple):
    purpose: Purpose
    digest: int = 0
    constants: int = 0  # a checksum
    is_compiled: bool = True
    may_wait: bool = False  # to share a schedule with later steps


def gather(topology: Topology, own: Any) -> list[Any]:
    """From all ranks of a replica, in the same order on each."""
    found = topology.pipeline.all_gather_object(own, what="the step's graph")
    return found if topology.tensor.size == 1 else topology.tensor.reduce_object(found, add, what="the step's graph")


class Constants:
    """What a job reads besides weights. A generator without a seed, say, makes it differ, and the first rank's counts.

    Tensors on the host are compared. Those on a device are always sent, since a comparison would wait for it.
    """

    def __init__(self, job: Job, batch: Collection[UntypedStorage]) -> None:
        self._nodes = [node for node in job.nodes if node.numbers or node.form.is_random]
        dense = [each for each in job.constants if each.spec.strides is not None and not each.grad and each.spec.nbytes]
        dense = [each for each in dense if internals.has_memory(_data(each))]
        self._on_host, self._on_device = [], []
        for each in dense:
            is_read = _data(each).untyped_storage() in batch
            if each.spec.device.type == "cpu" and not (is_read and each.spec.nbytes > _LARGEST_COMPARED_BATCH):
                self._on_host.append(each)
            elif not is_read:
                self._on_device.append(each)

    def checksum(self) -> int:
        return digest((*map(_checksum, self._on_host), *[(node.numbers, node.seed) for node in self._nodes]))

    def share(self, topology: Topology, differ: bool) -> None:
        """Collective over the replica's ranks."""
        for group in (each for each in (topology.tensor, topology.pipeline) if each.size > 1):
            if differ:
                own = [_data(each) for each in self._on_host], [(node.numbers, node.seed) for node in self._nodes]
                tensors, details = group.broadcast_object(own, what="the step's constants")
                for value, tensor in zip(self._on_host, tensors):
                    value.data = tensor
                for node, (numbers, seed) in zip(self._nodes, details):
                    node.numbers, node.seed = numbers, seed
            for value in self._on_device:
                data = compact(_data(value))
                data = torch.empty_like(data) if group.rank else data
                group.broadcast(data)
                value.data = data.expand(value.spec.shape)


def _data(value: Value) -> Tensor:
    assert value.data is not None
    return value.data


def _checksum(value: Value) -> int:
    data = value.data
    if data is None or value.spec.strides is None or not value.spec.nbytes or not internals.has_memory(data):
        return 0
    with internals.without_overrides():
        return zlib.crc32(as_bytes(compact(data.detach()).resolve_conj().contiguous().cpu()).numpy())  # type: ignore[arg-type]


class Export(NamedTuple):
    """Nodes that other ranks may lack. An input is a name, a weight's name, a constant, or an earlier node's result."""

    nodes: bytes
    constants: list[Tensor]
    targets: list[Any]


class Names:
    """Names for the values of this rank's graph, which are the same on all ranks that have them."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.of = recorder, dict[Value, int]()
        self.values: dict[int, list[Value]] = {}
        seen = Counter[int]()
        for node in dict.fromkeys(recorder.nodes):
            ins = [self.name(each) for each in node.ins]
            base = hash((node.form.digest, zlib.crc32(node.label.encode()), node.grad, node.numbers, *ins))
            seen[base] += node.call is not None or node.form.is_random
            for index, each in enumerate(node.outs):
                self.of[each] = hash((base, seen[base], index))
                self.values.setdefault(self.of[each], []).append(each)
        self.common: set[int] = set()

    def name(self, value: Value) -> int:
        if value not in self.of:
            self.of[value] = digest((value.weight, value.grad, value.spec.shape, not value.weight and _checksum(value)))
            self.values.setdefault(self.of[value], []).append(value)
        return self.of[value]

    def is_common(self, value: Value) -> bool:
        return self.of.get(value) in self.common

    def can_export(self, value: Value) -> bool:
        """Not if it needs a call that only some ranks have made."""
        return not any(node.call for node in ancestors([value], self.is_common))

    def export(self, values: Sequence[Value]) -> Export:
        references, constants, nodes = dict[Value, Hashable](), list[Tensor](), []

        def refer(value: Value) -> Hashable:
            if self.is_common(value):
                return "name", self.of[value]
            if value not in references and value.weight is not None:
                references[value] = "weight", value.weight
            elif value not in references:
                references[value] = "constant", len(constants)
                constants.append(_data(value).detach())
            return references[value]

        for node in ancestors(values, lambda each: self.is_common(each) or (each.data is not None and not each.weight)):
            nodes.append((node.form, [refer(each) for each in node.ins], node.numbers, node.seed, node.line))
            references |= {each: ("result", len(nodes) - 1, index) for index, each in enumerate(node.outs)}
        targets = [refer(each) for each in values]
        _Pickler(file := io.BytesIO()).dump(nodes)
        return Export(file.getvalue(), constants, targets)

    def rebuild(self, export: Export, device: torch.device) -> list[Value]:
        """The targets, in this rank's graph."""
        recorder, nodes, constants = self._recorder, list[Node](), [constant(each) for each in export.constants]

        def find(reference: Any) -> Value:
            kind, key, *index = reference
            if kind == "name":
                return self.values[key][0]
            if kind == "weight":
                return recorder.value(recorder.weights.tensors[key])
            return constants[key] if kind == "constant" else nodes[key].outs[index[0]]

        for form, references, numbers, seed, line in _Unpickler(io.BytesIO(export.nodes), device).load():
            ins = [find(each) for each in references]
            known: Form | None = (
                recorder.shapes.form(form.op, form.tree, form.ins, numbers)
                if isinstance(form.op, internals.OpOverload)
                else None
            )
            nodes.append(node := Node(known or form, ins, False, next(recorder.order), None, numbers))
            node.seed, node.line = seed, line
        return [find(each) for each in export.targets]


class _Pickler(pickle.Pickler):
    def persistent_id(self, item: Any) -> Any:
        if isinstance(item, internals.OpOverload):
            return str(item)
        return ("device",) if type(item) is torch.device and item.index is not None else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, device: torch.device) -> None:
        super().__init__(file)
        self._device = device

    def persistent_load(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self._device
        namespace, name, overload = key.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload)
