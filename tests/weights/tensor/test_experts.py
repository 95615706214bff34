"""Divided experts, and the other styles that transformers ships, give the result of one device."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_pipe.errors import PipeConfigError
from lightning_pipe.weights.tensor.layout import TensorLayout
from lightning_pipe.weights.tensor.styles import given_styles, shipped_styles
from tests.parity.case import Data, assert_close, held, logged
from tests.weights.tensor.models import (
    PLAN,
    WIDTH,
    Gpt,
    assert_parity,
    assert_parity_in_16_bits,
    fit,
    gpt,
    hub_case,
    initial,
    trainer_for,
)

slow = pytest.mark.slow
EXPERTS = {"mlp.experts": "ep_dispatch_experts"}
WITH_ATTENTION = {pattern: style for pattern, style in PLAN.items() if "attention" in pattern} | EXPERTS


class Stacked(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.n_experts, self.norm = count, nn.LayerNorm(WIDTH)
        self.up, self.down = (nn.Parameter(torch.randn(count, WIDTH, WIDTH) / 4) for _ in range(2))
        self.bias, self.gain = nn.Parameter(torch.randn(count, WIDTH)), nn.Parameter(torch.ones(WIDTH))

    def expert(self, index, x):
        return self.norm((x @ self.up[index]).tanh() @ self.down[index]) * self.gain + self.bias[index]

    def forward(self, x, chosen, weights):
        gates = [(weights * (chosen == index)).sum(-1, keepdim=True) for index in range(self.n_experts)]
        return sum(gate * self.expert(index, x) for index, gate in enumerate(gates))


class Moe(nn.Module):
    def __init__(self, count=4, reachable=4, kind=Stacked):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, reachable), kind(count)

    def forward(self, x):
        weights, chosen = self.router(x).float().softmax(-1).topk(2)
        return self.experts(x, chosen, weights=weights.to(x.dtype))


class Balanced(Gpt):
    """The balancing loss is not linear in the tokens, so it is right only if the router's results are whole."""

    def loss(self, batch):
        scores = []
        with self.blocks[0].mlp.router.register_forward_hook(lambda module, args, output: scores.append(output)):
            loss = super().loss(batch)
        return loss + 4 * scores[-1].float().softmax(-1).mean((0, 1)).square().sum()


def test_a_balancing_loss(ranks):
    results = assert_parity(ranks, 4, gpt(kind=Balanced, mlp=Moe), tensor_parallel_plan=WITH_ATTENTION)
    assert all(any(name.endswith("experts.up") for name in shares) for *_, shares in results)


def test_a_balancing_loss_with_sequence_parallelism(ranks):
    case, settings = gpt(kind=Balanced, mlp=Moe), {"tensor_parallel_plan": WITH_ATTENTION, "sequence_parallel": True}
    assert_parity(ranks, 2, case, num_microbatches=1, **settings)
    errors = ranks.errors(2, fit, case, settings | {"num_microbatches": 2})
    assert all("a hook inside it" in error for error in errors)


def test_a_rank_whose_experts_get_no_token(ranks):
    case = gpt({"gradient_clip_val": 0.5}, mlp=partial(Moe, reachable=2))
    assert_parity(ranks, 4, case, tensor_parallel_plan=EXPERTS, schedule="zero_bubble")


@slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.sample(1)
def test_16_bits(ranks, precision):
    """Every token goes to both experts, since a choice that rounding turns would hide all else."""
    case = gpt(kind=Balanced, mlp=partial(Moe, count=2, reachable=2))
    rounded = replace(case, trainer={"precision": precision})
    results = ranks.run(4, fit, rounded, {"tensor_parallel_plan": WITH_ATTENTION})
    assert_parity_in_16_bits(results, initial(case), fit(rounded)[0], fit(case)[0])


class KnowsItsIndex(Stacked):
    def expert(self, index, x):
        return super().expert(index, x) * (index + 1)


def test_experts_that_differ_by_more_than_their_weights_are_refused(ranks):
    errors = ranks.errors(2, fit, gpt(mlp=partial(Moe, kind=KnowsItsIndex)), {"tensor_parallel_plan": EXPERTS})
    assert all("`blocks.0.mlp.experts` computes something else than on one device" in each for each in errors), errors


@pytest.mark.parametrize(
    ("plan", "size", "message"),
    [
        (EXPERTS, 3, r"`blocks.0.mlp.experts.up` has shape \(4, 16, 16\), .* does not divide 4"),
        ({"mlp": "ep_dispatch_experts"}, 2, r"`blocks.0.mlp` ep_dispatch_experts, .* but it is a Moe"),
        ({"experts.up": "grouped_gemm"}, 2, r"the parameter `blocks.0.mlp.experts.up` the style 'grouped_gemm'"),
        ({"attention.k": "mla_kv_a_proj"}, 2, r"`blocks.0.attention.k` is mla_kv_a_proj, .* qk_rope_head_dim"),
    ],
)
def test_a_plan_that_does_not_fit(plan, size, message):
    module = Gpt(mlp=Moe)
    with pytest.raises(PipeConfigError, match=message):
        TensorLayout(module, given_styles(module, plan), size, False, ())


class WideHead(nn.Linear):
    def forward(self, x):
        return super().forward(x).float()


def test_what_a_shipped_plan_cannot_divide_stays_whole_with_a_warning():
    module = Gpt(depth=1, mlp=partial(Moe, count=3))
    module.head = WideHead(WIDTH, len(module.tokens.weight), bias=False)
    module.head.weight = module.tokens.weight
    module.tp_plan = {"tokens": "embedding_rowwise", "positions": "colwise", "head": "colwise_gather_output"}
    module.ep_plan = {"blocks.*.mlp.experts": "ep_dispatch_experts", "blocks.*.mlp.experts.norm.bias": "grouped_gemm"}
    with pytest.warns(UserWarning, match="2 modules, such as `head`, stay whole"):
        assert list(shipped_styles(module, 2)) == [module.positions]


ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8,
    "v_head_dim": 8, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2,
    "first_k_dense_replace": 1, "moe_intermediate_size": 16, "initializer_range": 0.2,
}  # fmt: skip
INDEXER = {"index_n_heads": 4, "index_head_dim": 8}
FEW = {"num_experts_per_tok": 2, "head_dim": 8, "initializer_range": 0.1}
QWEN = FEW | {"num_experts": 8, "moe_intermediate_size": 16}
MIXTRAL = FEW | {"num_local_experts": 4}
FAMILIES = {
    "experts": ("Qwen3Moe", QWEN | ROUTER_LOSS, "mlp.experts.down_proj"),
    "experts in a loop": ("Mixtral", MIXTRAL | ROUTER_LOSS | {"experts_implementation": "eager"}, "experts.down_proj"),
    "experts with biases": ("GptOss", MIXTRAL | ROUTER_LOSS, "mlp.experts.down_proj_bias"),
    "sorted rows": ("Llama4", MIXTRAL | {"intermediate_size_mlp": 48}, "feed_forward.experts.gate_up_proj"),
    "latent attention": ("DeepseekV3", LATENT, "self_attn.kv_b_proj.weight"),
    "a whole indexer": ("DeepseekV32", LATENT | INDEXER, "self_attn.kv_b_proj.weight"),
    "a norm for each expert": ("Ergo", QWEN | MIXTRAL, "experts.post_expert_norm.weight"),
    "a parameter for each head": ("GraniteSWA", {"initializer_range": 0.2}, "self_attn.sinks"),
    "one key for two ranks": (
        "MiniCPM5Moe",
        FEW | {"n_routed_experts": 4, "num_key_value_heads": 1},
        "self_attn.k_proj.weight",
    ),
}


@slow
@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.sample(2)
def test_shipped_plans(ranks, kind):
    family, changes, divided = FAMILIES[kind]
    results = assert_parity(ranks, 4, hub_case(family, **changes))
    assert any(name.endswith(divided) for *_, shares in results for name in shares)


@slow
@pytest.mark.parametrize("kind", ["experts", "sorted rows", "latent attention", "a parameter for each head"])
@pytest.mark.sample(2)
def test_shipped_plans_with_sequence_parallelism(ranks, kind):
    family, changes, _ = FAMILIES[kind]
    assert_parity(ranks, 4, hub_case(family, **changes | {"output_router_logits": False}), sequence_parallel=True)


def share_held(case):
    module = case.module()
    total = sum(each.numel() for each in module.parameters())
    trainer_for({}, limit_train_batches=1, limit_val_batches=0).fit(module, Data(case, 1))
    own = (each.to_local() if isinstance(each, DTensor) else each for each in module.parameters() if not each.is_meta)
    return sum(each.numel() for each in own) / total


@slow
@pytest.mark.parametrize(("family", "changes"), [("Qwen3Moe", QWEN), ("Mixtral", MIXTRAL)])
def test_a_rank_holds_about_a_quarter(ranks, family, changes):
    shares = ranks.run(4, share_held, hub_case(family, **changes | ROUTER_LOSS, num_hidden_layers=4))
    assert max(shares) < 0.3


def fit_in_turns(case, layouts, path):
    """An epoch on each layout, from the checkpoint of the one before."""
    for index, settings in enumerate(layouts):
        torch.manual_seed(index)
        module, trainer = case.module(), trainer_for(settings, max_epochs=index + 1, limit_val_batches=0)
        trainer.fit(module, Data(case, 1), ckpt_path=f"{path}{index - 1}.ckpt" if index else None)
        trainer.save_checkpoint(f"{path}{index}.ckpt")
    return held(module), logged(trainer)


@slow
def test_a_checkpoint_opens_on_any_layout(ranks, tmp_path):
    case = gpt({"limit_train_batches": 1}, mlp=Moe)
    divided = {"tensor_parallel_plan": EXPERTS}
    layouts = [divided, divided | {"tensor_parallel_size": 4}, {"tensor_parallel_size": 1}, divided]
    expected = fit_in_turns(case, [None] * len(layouts), tmp_path / "one")
    assert_close(ranks.run(4, fit_in_turns, case, layouts, tmp_path / "many"), initial(case), *expected)
