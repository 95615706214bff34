"""With a tensor axis, training ends with the weights and logged values of one device."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from tests.parity.case import Base, Case, Data
from tests.weights.tensor.models import (
    PLAN,
    WIDTH,
    WITH_HEAD,
    Attention,
    Gpt,
    assert_parity,
    fit,
    gpt,
    hub_case,
    trainer_for,
)

slow = pytest.mark.slow
SEQUENCE = {"tensor_parallel_plan": WITH_HEAD, "sequence_parallel": True}
GATHERED = {"attention.qkv": "colwise_gather_output", "attention.out": "rowwise_split_input"}


class FusedAttention(Attention):
    def __init__(self):
        super().__init__()
        del self.q, self.k, self.v
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def project(self, x):
        return self.qkv(x).chunk(3, -1)


class Loud(Gpt):
    """The gradients of its last block are a hundred times larger."""

    def __init__(self):
        super().__init__(tied=True)
        self.blocks[-1].mlp.down.weight.data *= 0.01
        self.blocks[-1].mlp.register_forward_hook(lambda module, args, output: output * 100)


class Flat(Base):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(8, 8) for _ in range(4))

    def loss(self, batch):
        return self.d(self.c(self.b(self.a(batch).tanh())).tanh()).square().mean()


def vectors(rows, index):
    return torch.randn(rows, 8)


def torch_styles():
    kinds = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    return {pattern: kinds[style]() for pattern, style in PLAN.items()}


class ParallelisesItself(Gpt):
    def configure_model(self):
        if self.device_mesh is not None and not hasattr(self, "is_parallel"):
            self.is_parallel = True
            assert self.device_mesh.mesh_dim_names == ("data_parallel", "tensor_parallel")
            parallelize_module(self, self.device_mesh["tensor_parallel"], self.styles())

    def styles(self):
        return {f"blocks.*.{pattern}": style for pattern, style in torch_styles().items() if "mlp" in pattern}


class PassesDTensors(ParallelisesItself):
    """From the first block to the head, the glue has DTensors that are divided along the sequence."""

    def __init__(self):
        super().__init__(depth=4)
        self.blocks = nn.ModuleList(block.mlp for block in self.blocks)

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))

    def styles(self):
        sharded = {"output_layouts": Shard(1), "use_local_output": False}
        return {
            "tokens": RowwiseParallel(input_layouts=Replicate(), **sharded),
            "blocks.*": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "blocks.*.up": ColwiseParallel(),
            "blocks.*.down": RowwiseParallel(**sharded),
            "norm": SequenceParallel(),
            "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }


def even_text(rows, index):
    return torch.randint(20, (rows, 7))


def test_one_stage(ranks):
    assert_parity(ranks, 2, gpt(), tensor_parallel_plan=PLAN | {"positions": "colwise"})


def test_unseeded_ranks_start_from_the_first_ones_weights(ranks):
    assert_parity(ranks, 4, gpt(tied=True), seed_by_rank=True, tensor_parallel_plan=WITH_HEAD)


@pytest.mark.parametrize(
    "schedule", ["zbv", *(pytest.param(each, marks=slow) for each in ("gpipe", "1f1b", "interleaved", "zero_bubble"))]
)
@pytest.mark.sample(2)
def test_sequence_parallel(ranks, schedule):
    assert_parity(ranks, 4, gpt(depth=4, tied=True), schedule=schedule, **SEQUENCE)


@slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recomputed", [1, ["Mlp", "LayerNorm"]])
@pytest.mark.sample(2)
def test_recomputation(ranks, recomputed, reentrant):
    assert_parity(ranks, 4, gpt(), activation_checkpointing=recomputed, reentrant_checkpointing=reentrant, **SEQUENCE)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.slow
@pytest.mark.sample(1)
def test_fused_projections(ranks, sequence_parallel):
    case = gpt(attention=FusedAttention)
    assert_parity(ranks, 2, case, tensor_parallel_plan=GATHERED, sequence_parallel=sequence_parallel)


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.slow
@pytest.mark.sample(1)
def test_clipping_counts_shards_and_ties_once(ranks, sequence_parallel):
    case = gpt({"gradient_clip_val": 0.05}, Loud)
    assert_parity(ranks, 4, case, tensor_parallel_plan=WITH_HEAD, sequence_parallel=sequence_parallel)


def test_a_cut_between_colwise_and_rowwise(ranks):
    plan = {"[ac]": "colwise", "[bd]": "rowwise"}
    results = assert_parity(ranks, 4, Case(Flat, vectors), tensor_parallel_plan=plan, split_points=["d"])
    assert set(results[-1][0]) == {"d.weight", "d.bias"}


@pytest.mark.slow
def test_torch_styles_in_the_plan(ranks):
    plan = {pattern: style for pattern, style in torch_styles().items() if "mlp" in pattern}
    plan |= {"tokens": RowwiseParallel(input_layouts=Replicate()), "head": ColwiseParallel(output_layouts=Replicate())}
    assert_parity(ranks, 4, Case(UnpaddedTied, even_text), tensor_parallel_plan=plan, schedule="zero_bubble")


class UnpaddedTied(Gpt):
    def __init__(self):
        super().__init__(tied=True)
        self.tokens.padding_idx = None


@pytest.mark.parametrize("stages", [2, pytest.param(1, marks=slow)])
@pytest.mark.slow
def test_a_module_that_parallelises_itself(ranks, stages):
    assert_parity(ranks, 4, gpt(kind=ParallelisesItself), seed_by_rank=True, pipeline_parallel_size=stages)


@pytest.mark.parametrize("schedule", ["1f1b", pytest.param("zbv", marks=slow)])
@pytest.mark.slow
@pytest.mark.sample(1)
def test_dtensors_cross_stages(ranks, schedule):
    assert_parity(ranks, 4, Case(PassesDTensors, even_text), schedule=schedule)


class Measured(Gpt):
    def on_fit_start(self):
        self.lengths = set()
        for block in self.blocks:
            block.register_forward_hook(lambda module, args, output: self.lengths.add(output.shape[1]))


def lengths_between_blocks():
    module = Measured(depth=4)
    trainer_for(SEQUENCE | {"split_points": ["blocks.2"]}, limit_val_batches=0, limit_train_batches=2).fit(
        module, Data(gpt(), 1)
    )
    return module.lengths


def test_shares_of_the_sequence_cross_stages(ranks):
    assert ranks.run(4, lengths_between_blocks) == [{3, 4}, {3}, {3, 4, 6, 7}, {3, 6, 7}]


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_dropout_keeps_whole_weights_equal(ranks, sequence_parallel):
    settings = {"tensor_parallel_plan": PLAN, "sequence_parallel": sequence_parallel}
    (first, first_logs, _), (second, second_logs, _) = ranks.run(2, fit, gpt(dropout=0.3), settings)
    assert first_logs == second_logs
    assert all(torch.equal(first[name], second[name]) for name in first)


class Augmented(torch.utils.data.IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(dist.get_rank())
        return (torch.randint(20, (4, 7), generator=generator) for _ in range(3))


class Remembers(Gpt):
    seen = ()

    def on_train_batch_start(self, batch, batch_idx):
        self.seen = (*self.seen, batch.tolist())


def batches_seen(stages):
    module, loader = Remembers(), torch.utils.data.DataLoader(Augmented(), batch_size=None)
    trainer_for({"tensor_parallel_plan": PLAN, "pipeline_parallel_size": stages}, limit_val_batches=0).fit(
        module, loader
    )
    return module.seen


@pytest.mark.parametrize(("stages", "readers"), [(2, [0, 0, 0, 0]), (1, [0, 0, 2, 2])])
def test_one_rank_reads_for_a_replica(ranks, stages, readers):
    seen = ranks.run(4, batches_seen, stages)
    assert [seen.index(each) for each in seen] == readers


@slow
@pytest.mark.parametrize(
    ("family", "changes", "sequence_parallel"),
    [
        ("Llama", {}, False),
        ("Llama", {"tie_word_embeddings": True}, True),
        ("Llama", {"vocab_size": 65}, False),
        ("Qwen3", {"head_dim": 8}, False),
        ("Phi3", {}, True),
    ],
)
@pytest.mark.sample(2)
def test_shipped_plans(ranks, family, changes, sequence_parallel):
    results = assert_parity(ranks, 4, hub_case(family, **changes), sequence_parallel=sequence_parallel)
    assert "model.model.layers.0.self_attn.o_proj.weight" in results[0][2]


@slow
def test_eight_processes_as_2x2x2(ranks):
    case = gpt({"accumulate_grad_batches": 2}, tied=True)
    assert_parity(ranks, 8, case, pipeline_parallel_size=2, tensor_parallel_plan=WITH_HEAD)


@slow
def test_eight_processes_as_4_interleaved_stages_with_sequence_parallelism(ranks):
    case = gpt(depth=8, attention=partial(Attention, fused=True))
    assert_parity(ranks, 8, case, schedule="interleaved", chunks_per_rank=2, num_microbatches=4, **SEQUENCE)


@slow
@pytest.mark.parametrize(("sharding", "stages"), [("optimizer", 1), ("parameters", 1), ("parameters", 2)])
@pytest.mark.sample(1)
def test_sharding_over_replicas(ranks, sharding, stages):
    case = gpt({"gradient_clip_val": 0.5}, tied=True)
    assert_parity(ranks, 4 * stages, case, pipeline_parallel_size=stages, sharding=sharding, **SEQUENCE)


class Compiled(Gpt):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.compile(backend="aot_eager")


@slow
@pytest.mark.spare
def test_compiled_blocks(ranks):
    assert_parity(ranks, 4, gpt({"limit_train_batches": 1, "limit_val_batches": 0}, Compiled), **SEQUENCE)


def generating(use_cache):
    from tests.parity.hub_more import Generating

    model = hub_case("Llama").module().model
    model.generation_config.use_cache = use_cache
    return Generating(model)


@slow
def test_a_step_generates_without_a_cache_and_is_refused_with_one(ranks):
    batch = hub_case("Llama").batch
    assert_parity(ranks, 2, Case(partial(generating, False), batch))
    assert all("use_cache=False" in each for each in ranks.errors(2, fit, Case(partial(generating, True), batch), {}))
