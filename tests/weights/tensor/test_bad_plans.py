"""A plan that cannot give the result of one device is refused, with the module's name and a remedy."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.tensor.layout import TensorLayout
from lightning_pipe.weights.tensor.styles import given_styles
from tests.weights.tensor.models import HEADS, PLAN, WIDTH, Attention, Gpt, Mlp, fit, gpt, hub_case
from tests.weights.tensor.test_training import FusedAttention

MLP = {pattern: style for pattern, style in PLAN.items() if "mlp" in pattern}


@pytest.mark.parametrize(
    ("module", "plan", "size", "message"),
    [
        (Gpt, {"mlp.upp": "colwise"}, 2, r"`mlp.upp`, which matches no submodule of Gpt. Did you mean `mlp.up`"),
        (Gpt, {"mlp.up": "columnwise"}, 2, r"`blocks.0.mlp.up` the style 'columnwise'. Did you mean 'colwise'"),
        (Gpt, {"mlp": "colwise"}, 2, r"`blocks.0.mlp` colwise, which takes an nn.Linear .* but it is a Mlp"),
        (Gpt, {"head": "colwise"}, 2, r"`head` is colwise, but no rowwise layer .* use colwise_gather_output"),
        (Gpt, {"mlp.down": "rowwise"}, 2, r"`blocks.0.mlp.down` is rowwise, .* use rowwise_split_input"),
        (Gpt, PLAN, 8, r"`blocks.0.attention` has 4 heads .* tensor_parallel_size=8 does not divide. Choose"),
        (partial(Gpt, mlp=partial(Mlp, width=9)), PLAN, 2, r"`blocks.0.mlp.up.weight` .* does not divide 9. Choose"),
        (partial(Gpt, tied=True), {"tokens": "colwise", "head": "colwise_gather_output"}, 2, r"`tokens` and `head`"),
    ],
)
def test_a_plan_that_does_not_fit(module, plan, size, message):
    module = module()
    with pytest.raises(PipeConfigError, match=message):
        TensorLayout(module, given_styles(module, plan), size, False, ())


def test_sequence_parallelism_without_blocks():
    module = nn.ModuleDict({"mlp": Mlp()})
    with pytest.raises(PipeConfigError, match="needs blocks in a ModuleList"):
        TensorLayout(module, given_styles(module, MLP), 2, True, ())


class HiddenHeadCount(Attention):
    """Each rank would take half of every head for a head."""

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in self.project(x))
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class FixedWidth(Mlp):
    def forward(self, x):
        return self.down(self.up(x).view(*x.shape[:2], 2 * WIDTH))


class NormedHeads(Attention):
    def __init__(self):
        super().__init__()
        self.q_norm = nn.LayerNorm(WIDTH // HEADS)

    def project(self, x):
        return self.q_norm(self.q(x).unflatten(-1, (self.n_head, -1))).flatten(2), self.k(x), self.v(x)


class ReadsBetweenBlocks(Gpt):
    def loss(self, batch):
        x = self.blocks[0](self.tokens(batch))
        return x.square().mean() + self.head(self.norm(self.blocks[1](x))).square().mean()


class HookedAttention(Gpt):
    def loss(self, batch):
        found = []
        with self.blocks[0].attention.q.register_forward_hook(lambda module, args, output: found.append(output)):
            return super().loss(batch) + found[0].square().mean()


class HookedWeight(Gpt):
    def __init__(self):
        super().__init__()
        self.blocks[0].mlp.up.weight.register_hook(torch.zeros_like)


FUSED = {"attention.qkv": "colwise", "attention.out": "rowwise"}
OTHER = "` computes something else than on one device"


@pytest.mark.parametrize(
    ("size", "case", "plan", "sequence_parallel", "message"),
    [
        (4, gpt(), None, False, "tensor_parallel_size=2 needs a plan, and Gpt ships none. Give tensor_parallel_plan"),
        (4, gpt(attention=FusedAttention), FUSED, False, f"`blocks.0.attention{OTHER}"),
        (2, gpt(attention=HiddenHeadCount), PLAN, False, f"`blocks.0.attention{OTHER}"),
        (2, gpt(), MLP, True, f"`blocks.0{OTHER}"),
        (2, gpt(mlp=FixedWidth), PLAN, False, "`blocks.0.mlp` fails (shape"),
        (2, gpt(attention=NormedHeads), PLAN, False, "Give its module the style replicated_with_grad_allreduce"),
        (2, gpt(kind=ReadsBetweenBlocks), PLAN, True, "different results on the ranks of the tensor axis"),
        (4, gpt(kind=HookedAttention), PLAN, False, "`blocks.0.attention` must run whole on one rank, but a hook"),
        (2, gpt(kind=HookedWeight), PLAN, False, "`blocks.0.mlp.up.weight` has a gradient hook"),
    ],
)
def test_every_rank_stops(ranks, size, case, plan, sequence_parallel, message):
    errors = ranks.errors(size, fit, case, {"tensor_parallel_plan": plan, "sequence_parallel": sequence_parallel})
    assert all(message in (error or "") for error in errors), errors


@pytest.mark.slow
def test_key_value_heads_that_the_size_does_not_divide(ranks):
    errors = ranks.errors(4, fit, hub_case("Llama"), {"tensor_parallel_size": 4})
    assert all("`model.model.layers.0.self_attn` has 2 heads (in `k_proj`)" in error for error in errors), errors
