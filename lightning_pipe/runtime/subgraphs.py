"""Sends nodes from one rank's graph to the others, as when only rank 0 computes and prints an accuracy."""

import io
import pickle
import zlib
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pipe.capture.recorder import Recorder, constant
from lightning_pipe.compat import internals
from lightning_pipe.graph.ir import Form, Node, Value, ancestors, digest
from lightning_pipe.runtime.agreement import checksum, data_of


class Subgraph(NamedTuple):
    """The serialized nodes and constants for values that only one rank's step reads, to send to the other ranks."""

    nodes: bytes
    constants: list[Tensor]
    targets: list[Any]


class ValueHashes:
    """Gives each value of this rank's graph a hash, by which the ranks find what their graphs have in common."""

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
            self.of[value] = digest((value.weight, value.grad, value.spec.shape, not value.weight and checksum(value)))
            self.values.setdefault(self.of[value], []).append(value)
        return self.of[value]

    def is_common(self, value: Value) -> bool:
        return self.of.get(value) in self.common

    def can_serialize(self, value: Value) -> bool:
        """Whether the nodes that compute a value can be sent to other ranks: not if they include a call of a unit."""
        return not any(node.call for node in ancestors([value], self.is_common))

    def serialize(self, values: Sequence[Value]) -> Subgraph:
        references, constants, nodes = dict[Value, Hashable](), list[Tensor](), []

        def refer(value: Value) -> Hashable:
            if self.is_common(value):
                return "name", self.of[value]
            if value not in references and value.weight is not None:
                references[value] = "weight", value.weight
            elif value not in references:
                references[value] = "constant", len(constants)
                constants.append(data_of(value).detach())
            return references[value]

        for node in ancestors(values, lambda each: self.is_common(each) or (each.data is not None and not each.weight)):
            nodes.append((node.form, [refer(each) for each in node.ins], node.numbers, node.seed, node.line))
            references |= {each: ("result", len(nodes) - 1, index) for index, each in enumerate(node.outs)}
        targets = [refer(each) for each in values]
        _Pickler(file := io.BytesIO()).dump(nodes)
        return Subgraph(file.getvalue(), constants, targets)

    def rebuild(self, subgraph: Subgraph, device: torch.device) -> list[Value]:
        """Add the nodes that another rank has sent to this rank's graph, and return the values to compute for it."""
        recorder, nodes, constants = self._recorder, list[Node](), [constant(each) for each in subgraph.constants]

        def find(reference: Any) -> Value:
            kind, key, *index = reference
            if kind == "name":
                return self.values[key][0]
            if kind == "weight":
                return recorder.value(recorder.weights.tensors[key])
            return constants[key] if kind == "constant" else nodes[key].outs[index[0]]

        for form, references, numbers, seed, line in _Unpickler(io.BytesIO(subgraph.nodes), device).load():
            ins = [find(each) for each in references]
            known: Form | None = (
                recorder.shapes.form(form.op, form.tree, form.ins, numbers)
                if isinstance(form.op, internals.OpOverload)
                else None
            )
            nodes.append(node := Node(known or form, ins, False, next(recorder.order), None, numbers))
            node.seed, node.line = seed, line
        return [find(each) for each in subgraph.targets]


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
