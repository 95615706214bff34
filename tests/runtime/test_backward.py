import gc
import random
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lightning_pipe.compat.pytorch import SHOWS_PACKING, grouped_mm
from lightning_pipe.errors import PipeError
from lightning_pipe.runtime.backward.passes import input_backward, whole_backward
from tests.gpu.kernels import Gate, Norm, Squash

N = 8


class Arrival(torch.autograd.Function):
    @staticmethod
    def forward(ctx, anchor, payload):
        ctx.arrived = []
        return payload.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.arrived.append(grad)
        return None, None


class Spy(torch.autograd.Function):
    """The product of its tensors, with a backward that leaves `name` in `log`."""

    @staticmethod
    def forward(ctx, log, name, x, y=None):
        ctx.note = partial(log.append, name)
        ctx.save_for_backward(x, y)
        return x.clone() if y is None else x * y

    @staticmethod
    def backward(ctx, grad):
        ctx.note()
        x, y = ctx.saved_tensors
        if y is None:
            return None, None, grad, None
        return None, None, grad * y if ctx.needs_input_grad[2] else None, grad * x if ctx.needs_input_grad[3] else None


class Drop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


class Parts(nn.Module):
    """Layers and weights from which each case composes a stage."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(N, N), nn.Linear(N, N), nn.LayerNorm(N)
        self.frozen = nn.Linear(N, N).requires_grad_(False)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(N, N))
        self.w, self.v, self.experts = (nn.Parameter(torch.randn(size) / 3) for size in [(N, N), (N,), (2, N, N)])
        self.table, self.sparse = nn.Embedding(N, N), nn.Embedding(N, N, sparse=True)
        self.conv, self.up = nn.Conv1d(N, 4, 3, 2, 2, 2, groups=2), nn.ConvTranspose2d(1, 2, 3, 2, output_padding=1)
        self.lstm = nn.LSTM(N, N)
        self.ids = torch.tensor([0, 3, 3, 1, 7, 2, 0, 5])
        self.log = []

    def spy(self, name, *tensors):
        return Spy.apply(self.log, name, *tensors)

    def mlp(self, x):
        return x + self.b(F.gelu(self.a(self.norm(x))))

    def region(self, x):
        self.log.append("forward")
        return F.dropout(self.normed(self.mlp(x))) * self.spy("weight", self.v).exp()

    def hooked(self, name, tensor):
        tensor.register_hook(lambda grad: self.log.append(name) or 2 * grad)
        return tensor

    def offloaded(self, x):
        with saved_tensors_hooks(lambda tensor: [tensor.detach()], list.pop):  # Hands each tensor out once.
            x = self.a(x) * self.spy("weight", self.v).exp()
        return self.b(x)

    def in_place(self, x):
        y = self.a(x.relu_()).mul_(2)
        y[:2] += self.v
        y[2:].addmm_(x[2:], self.w)
        return self.b(y)


def graph(stage, model, shape=(N, N), count=1):
    """The roots, gradients and inputs of one microbatch, whose outputs are freed."""
    anchor = torch.zeros((), requires_grad=True)
    received = [Arrival.apply(anchor, torch.randn(shape)) for _ in range(count)]
    inputs = [tensor.grad_fn for tensor in received]
    outputs = stage(model, *received)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    return [get_gradient_edge(y) for y in outputs], [torch.randn_like(y) for y in outputs], inputs


def train(stage, build, split, **options):
    """Run three microbatches. Return what both ways must agree on, and the weights that the second halves reach."""
    torch.manual_seed(0)
    model = build()
    seen, hooked = {}, []
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.register_hook(lambda g, n=name: g if g is None else seen.setdefault(n, []).append(g.clone()))
            weight.register_post_accumulate_grad_hook(lambda w, n=name: None if w.grad is None else hooked.append(n))
    graphs = [graph(stage, model, **options) for _ in range(3)]
    rest = [input_backward(*g) if split else torch.autograd.backward(*g[:2]) for g in graphs]
    arrived = [[list(node.arrived) for node in inputs] for _, _, inputs in graphs]
    early = len(hooked)
    for finish in filter(None, rest):
        finish()
    assert [[len(node.arrived) for node in g[2]] for g in graphs] == [list(map(len, row)) for row in arrived]
    grads = {name: weight.grad for name, weight in model.named_parameters()}
    return (grads, arrived, seen), Counter(hooked + getattr(model, "log", [])), set(hooked[early:])


def compare(stage, build=Parts, **options):
    expected, expected_events, _ = train(stage, build, False, **options)
    actual, events, deferred = train(stage, build, True, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert events == expected_events
    return deferred


AB = "a.weight b.weight"
NORMED = "normed.parametrizations.weight.original0 normed.parametrizations.weight.original1"
EVERY = f"{AB} a.bias b.bias norm.weight norm.bias"
OFFSETS = torch.tensor([4, N], dtype=torch.int32)
# Each stage, and the weights whose gradients must wait for the second half.
CASES = {
    "mlp": (Parts.mlp, AB),
    "frozen layer": (lambda m, x: m.b(m.frozen(m.a(x))), AB),
    "no weights": (lambda m, x: m.frozen(x).sin(), ""),
    "used twice": (lambda m, x: m.mlp(m.mlp(x)), AB),
    "both factors": (lambda m, x: (m.w @ x) @ m.w.t() + m.a.weight.t() @ x, "w a.weight"),
    "tied to a table": (lambda m, x: F.linear(x + m.table(m.ids), m.table.weight), "table.weight"),
    "tied to a scale": (lambda m, x: m.a(x * m.a.weight) / m.a.weight[0].exp(), "a.weight"),
    "tied to a bias": (lambda m, x: F.linear(x, m.w, m.w[0]), "w"),
    "tied to a norm": (lambda m, x: F.layer_norm(x, (N,), m.w[0], m.w[1]) @ m.w, "w"),
    "scaled": (lambda m, x: torch.addmm(m.v, x, m.w, alpha=0.5, beta=3), "w"),
    "batched": (lambda m, x: torch.baddbmm(m.v, m.experts, x.expand(2, N, N), alpha=2) @ m.experts, "experts"),
    "grouped": (lambda m, x: grouped_mm(x, m.experts.mT, offs=OFFSETS), "experts"),
    "grouped by rows": (lambda m, x: grouped_mm(x, m.experts, offs=OFFSETS), "experts"),
    "complex": (lambda m, x: (torch.complex(x, x.cos()) @ torch.complex(m.w, m.w.t())).abs(), "w"),
    "convolutions": (lambda m, x: m.up(m.conv(x)[None]), "conv.weight conv.bias up.weight up.bias"),
    "autocast": (torch.autocast("cpu", torch.bfloat16)(Parts.mlp), AB),
    "weight norm": (lambda m, x: m.normed(x), NORMED),
    "multi-output trunk": (lambda m, x: m.b(m.a(x).unbind()[1]), AB),
    "multi-output branch": (lambda m, x: [x @ w for w in m.w.split(3, 1)[1:]], "w"),
    "in place": (Parts.in_place, AB),
    "sparse table": (lambda m, x: m.a(x + m.sparse(m.ids)), "a.weight sparse.weight"),
    "sparse operand": (lambda m, x: torch.mm(x.relu().to_sparse(), m.w.t()), "w"),
    "unused output": (lambda m, x: (m.a(x), m.b(x))[1], "b.weight"),
    "no gradient": (lambda m, x: Drop.apply(m.a(x) * m.table(m.ids)) + m.b(x), "b.weight"),
    "custom fork": (lambda m, x: m.a(m.spy("fork", x, m.w)), "a.weight"),
    "tied custom fork": (lambda m, x: m.spy("fork", x, m.w) @ m.w, "w"),
    "custom branch": (lambda m, x: x * m.spy("weight", m.v), "v"),
    "hooks": (lambda m, x: m.hooked("y", x @ m.hooked("w", m.w * 2)) * m.hooked("t", m.table(m.ids)), "w table.weight"),
    "recurrent": (lambda m, x: m.b(m.lstm(m.a(x))[0]), AB),
    "gradient adopted as a view": (lambda m, x: x @ m.w + m.a.weight.view(N, N), "w"),
    "input as root": (lambda m, x: [x, m.a(x), x], "a.weight"),
    "weight as root": (lambda m, x: [m.w, m.v, x @ m.w], "w"),
    "penalty as root": (lambda m, x: [m.a(x), m.a.weight.square().sum()], "a.weight"),
    "root behind a root": (lambda m, x: [y := m.a(x), m.b(y)], AB),
    "input unreachable": (lambda m, x: m.mlp(x.detach()), EVERY),
    "no roots": (lambda m, x: [], ""),
    "checkpoint": (lambda m, x: checkpoint(m.region, x, use_reentrant=False), f"{AB} {NORMED} v"),
    "nested checkpoints": (
        lambda m, x: checkpoint(lambda y: m.a(checkpoint(m.region, y, use_reentrant=False)), x, use_reentrant=False),
        f"{AB} {NORMED} v",
    ),
    "reentrant checkpoint": (lambda m, x: m.a(checkpoint(m.region, x, use_reentrant=True)), ""),
    "overwritten gradient": (lambda m, x: Norm.apply(x, m.v) + m.a(x), "a.weight"),
    "overwritten operand": (lambda m, x: m.a(y := Squash.apply(x)) * m.b(y), AB),
    "overwritten inputs": (lambda m, x: Gate.apply(y := m.a(x), x.sin()) + m.b(y), AB),
    "overwritten and detached": (lambda m, x: m.a(y := Squash.apply(x)) + m.b(y.detach()), "a.weight"),
    "overwritten in a branch": (lambda m, x: Norm.apply(m.w, m.v) + (m.a(x) + m.b(x)), f"{AB} w v"),
    "saved-tensor hooks": (Parts.offloaded, "b.weight"),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_a_plain_backward_and_defers(name):
    stage, deferred = CASES[name]
    if name in ("checkpoint", "nested checkpoints", "saved-tensor hooks") and not SHOWS_PACKING:
        deferred = ""
    assert compare(stage) == set(deferred.split())


def test_a_stage_without_inputs_defers_everything():
    assert compare(lambda m: m.mlp(m.table(m.ids)), count=0) == {*EVERY.split(), "table.weight"}


def test_several_inputs_of_which_one_is_unused():
    assert compare(lambda m, x, y, unused: m.a(x) @ m.b(y) + y, count=3) == set(AB.split())


def test_whole_backward():
    model = Parts()
    roots, grads, inputs = graph(lambda m, x: [m.w, x], model)
    whole_backward(roots, grads)
    torch.testing.assert_close([model.w.grad, *inputs[0].arrived], grads)
    whole_backward([], [])


def test_each_side_of_a_product_runs_in_its_own_half():
    model = Parts()
    finish = input_backward(*graph(lambda m, x: m.spy("input", x) * m.spy("weight", m.v), model))
    assert model.log == ["input"]
    finish()
    assert model.log == ["input", "weight"]


@pytest.mark.parametrize("stage", [Parts.mlp, CASES["convolutions"][0]])
def test_the_halves_share_the_arithmetic(stage):
    model = Parts()
    plain, split = graph(stage, model), graph(stage, model)
    with FlopCounterMode(display=False) as counter:
        whole_backward(*plain[:2])
        total = counter.get_total_flops()
        finish = input_backward(*split)
        first = counter.get_total_flops() - total
        finish()
        assert 0 < first <= total / 2
        assert counter.get_total_flops() == 2 * total


def test_an_unknown_node_computes_each_output_once():
    model = Parts()
    split = graph(lambda m, x: torch.linalg.solve(x, m.table(m.ids)) * m.spy("weight", m.v), model)
    with torch.profiler.profile() as profile:
        input_backward(*split)
    assert sum(event.name == "aten::mul" for event in profile.events()) == 2


@pytest.mark.parametrize("recompute", [False, True])
def test_memory_is_freed_without_the_collector(recompute):
    storages, kept = {}, {"operand", "active"} if SHOWS_PACKING or not recompute else set()

    def region(model, x):
        x = x.sin()
        hidden = model.a(x)
        output = model.b(active := F.gelu(hidden))
        for name, tensor in {"operand": x, "hidden": hidden, "active": active}.items():
            storages[name] = StorageWeakRef(tensor.untyped_storage())
        return output.sin()

    gc.disable()
    try:
        stage = partial(checkpoint, region, use_reentrant=False, early_stop=False) if recompute else region
        roots, grads, inputs = graph(stage, Parts())
        finish = input_backward(roots, grads, inputs)
        assert {name for name, storage in storages.items() if not storage.expired()} == kept
        finish()
        assert all(storage.expired() for storage in storages.values())
    finally:
        gc.enable()


def test_a_branch_outlives_the_trunk():
    model = Parts()
    finish = input_backward(*graph(lambda m, x: x @ m.spy("weight", m.w), model))
    gc.collect()
    finish()
    assert model.w.grad is not None


@pytest.mark.parametrize("target", ["gradient", "operand"])
def test_overwriting_a_kept_tensor_is_an_error(target):
    operands = []
    roots, grads, inputs = graph(lambda m, x: operands.append(x.detach()) or m.a(x), Parts())
    finish = input_backward(roots, grads, inputs)
    (grads if target == "gradient" else operands)[0].zero_()
    with pytest.raises(PipeError, match="modified in place"):
        finish()


def test_what_an_earlier_stage_can_reach_is_copied():
    model, x, grad = Parts(), torch.randn(N, N, requires_grad=True), torch.randn(N, N)
    expected, y = grad.T @ x.detach(), x.view(N, N) + model.a(x)
    finish = input_backward([get_gradient_edge(y)], [grad], [get_gradient_edge(x).node], shares_inputs=True)
    x.data.zero_(), x.grad.data.zero_()
    finish()
    torch.testing.assert_close(model.a.weight.grad, expected)


def test_only_what_shares_its_memory_is_copied():
    def stage(m, x):
        y = Squash.apply(x)
        return m.b(m.a(y).sin()).sin() * m.frozen(y) * (y @ m.w)

    split = graph(stage, Parts())
    copied = []
    with mock.patch.object(torch.Tensor, "clone", lambda each: copied.append(each.shape) or torch.clone(each)):
        input_backward(*split)
    assert copied.count((N, N)) == 1  # y


def test_fsdp_blocks_are_not_split():
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import RegisterPostBackwardFunction

    methods = {"forward": staticmethod(Drop.forward), "backward": staticmethod(lambda ctx, grad: grad)}
    namesake = type(RegisterPostBackwardFunction.__name__, (torch.autograd.Function,), methods)
    assert not compare(lambda m, x: m.mlp(namesake.apply(x)))


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.slow, pytest.mark.spare])]
)
def test_compiled_blocks(backend):
    block = torch.compile(Parts.mlp, backend=backend, fullgraph=True)
    assert compare(lambda m, x: m.a(block(m, x @ m.w))) == {"w", "a.weight"}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_hugging_face_models(family, recompute):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": N, "intermediate_size": 2 * N, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(vocab_size=N, bos_token_id=0, eos_token_id=0, **sizes)

    def build():
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        if recompute:
            for layer in model.modules():
                if isinstance(layer, transformers.GradientCheckpointingLayer):
                    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        return model

    def stage(model, x):
        ids = torch.randint(N, x.shape[:2])
        return model(inputs_embeds=x + model.get_input_embeddings()(ids), labels=ids, use_cache=False).loss

    matrices = {name for name, weight in build().named_parameters() if weight.dim() == 2}
    assert compare(stage, build, shape=(2, 5, N)) == (matrices if SHOWS_PACKING or not recompute else set())


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    def stage(m, x, y):
        rng = random.Random(seed)
        operations = [
            *(torch.mm, torch.add, torch.mul, torch.maximum),
            lambda p, q: F.linear(p, q, m.v),
            lambda p, q: m.a(p).add_(q),
            lambda p, q: torch.cat([p, q]).split([3, N, N - 3])[1],
            lambda p, q: m.spy("product", p, q),
            lambda p, q: m.hooked("hook", p.t()),
            lambda p, q: m.frozen(p.detach()) * m.v,
            lambda p, q: F.layer_norm(p, (N,), q[0], eps=0.1),
            lambda p, q: checkpoint(lambda p: m.log.append("forward") or m.b(p) @ q.sin(), p, use_reentrant=False),
        ]
        values = [x, y, m.w, m.experts[0], m.table(m.ids), m.b.weight]
        for _ in range(14):
            values.append(rng.choice(operations)(rng.choice(values[-4:] + [x]), rng.choice(values)).tanh())
        return [values[-1], *rng.sample(values, 2)]

    compare(stage, count=2)
