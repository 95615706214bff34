import gc
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch

from lightning_pipe.comm.codec import Buffer, Encoded, Pinned, decode, encode
from tests.comm.helpers import CPU, assert_same, awkward_tensors

Pair = namedtuple("Pair", "left right")


class Boxes(torch.Tensor):
    pass


def copied(obj):
    buffer = encode(obj)
    result = decode(buffer, CPU)
    buffer.array[:] = 255
    return result


def test_every_layout_and_dtype_survives():
    for actual, expected in zip(copied(awkward_tensors()), awkward_tensors(), strict=True):
        assert_same(actual, expected)


def test_structure_and_identity_survive():
    tokens = torch.arange(4)
    result = copied({"pair": Pair(tokens, tokens), "array": np.arange(3), "text": ["a", None]})
    assert result["pair"].left is result["pair"].right
    assert (result["array"].tolist(), result["text"]) == ([0, 1, 2], ["a", None])


@pytest.mark.parametrize("kind", [torch.Tensor, Boxes])
def test_a_view_leaves_its_storage_behind(kind):
    assert Encoded(torch.zeros(1000, 100).as_subclass(kind)[3]).size < 1000


def test_subclasses_attributes_and_requires_grad_survive():
    boxes, tagged = torch.ones(2, 4).as_subclass(Boxes), torch.ones(2)
    boxes.canvas, tagged.unit = (3, torch.tensor(4)), "m"
    parameter, product = torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True) * 2
    originals = [boxes, tagged, parameter, product]
    results = copied(originals)
    for actual, expected in zip(results, originals):
        assert_same(actual, expected)
        assert (actual.requires_grad, actual.__dict__) == (expected.requires_grad, expected.__dict__)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_without_plain_memory_survive():
    eye = torch.eye(3)
    for sparse in (eye.to_sparse(), eye.to_sparse_csr()):
        result = copied(sparse)
        assert result.layout == sparse.layout and torch.equal(result.to_dense(), eye)
    for layout in (torch.strided, torch.jagged):
        nested = copied(torch.nested.nested_tensor([eye, eye[:1]], layout=layout))
        assert [part.tolist() for part in nested.unbind()] == [eye.tolist(), eye[:1].tolist()]
    assert torch.equal(copied(torch.quantize_per_tensor(eye, 0.5, 0, torch.qint8)).dequantize(), eye)
    assert copied(eye.to("meta")).is_meta


def test_a_freed_tensor_is_refused():
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        Encoded(tensor)


def test_the_default_device_does_not_matter():
    ones = torch.ones(2)
    with torch.device("meta"):
        result = copied(ones)
    assert_same(result, ones)


def test_tensors_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        tensor = torch.ones(2)
        references = weakref.ref(tensor), weakref.ref(copied([tensor])[0])
        del tensor
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_batch_for_a_gpu_lands_in_pinned_memory(device, monkeypatch):
    requests, allocate = [], torch.empty_strided

    def noting(*args, pin_memory, **kwargs):
        requests.append(pin_memory)
        return allocate(*args, **kwargs)

    encoded = Encoded((torch.ones(1), Pinned({"ids": torch.arange(3)})))
    encoded.write(buffer := Buffer(encoded.size))
    monkeypatch.setattr(torch, "empty_strided", noting)
    assert decode(buffer, torch.device(device))[1].value["ids"].tolist() == [0, 1, 2]
    assert requests == [False, device == "cuda"]
