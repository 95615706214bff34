"""Small models for the tensor axis, and their comparison with one device."""

import math
import warnings
from functools import cache, partial

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_pipe import PipeStrategy
from tests.parity.case import Base, Case, Data, assert_close, held, logged

VOCAB, WIDTH, HEADS = 24, 16, 4
PLAN = {"attention.[qkv]": "colwise", "attention.out": "rowwise", "mlp.up": "colwise", "mlp.down": "rowwise"}
WITH_HEAD = PLAN | {"head": "colwise_gather_output"}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def visible(kind, length):
    query, key = torch.arange(length)[:, None], torch.arange(length)
    near = {"global": True, "local": query - key < 3, "sparse": (query // 2 == key // 2) | (key < 2)}[kind]
    return (key <= query) & near


class Attention(nn.Module):
    def __init__(self, kind="global", fused=False, heads=HEADS):
        super().__init__()
        self.kind, self.fused, self.n_head = kind, fused, heads
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def project(self, x):
        return self.q(x), self.k(x), self.v(x)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for each in self.project(x))
        mask = visible(self.kind, x.shape[1])
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, mask)
        else:
            mixed = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~mask, -math.inf).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, fused=False, width=2 * WIDTH):
        super().__init__()
        self.fused, self.up, self.down = fused, nn.Linear(WIDTH, width), nn.Linear(width, WIDTH)

    def forward(self, x):
        x = self.up(x)
        return self.down(F.gelu(x) if self.fused else x * 0.5 * (1 + torch.erf(x / math.sqrt(2))))


class Block(nn.Module):
    def __init__(self, attention, mlp, dropout):
        super().__init__()
        self.before, self.attention, self.between, self.mlp = nn.LayerNorm(WIDTH), attention, nn.LayerNorm(WIDTH), mlp
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.before(x)))
        return x + self.dropout(self.mlp(self.between(x)))


class Gpt(Base):
    def __init__(self, depth=2, tied=False, attention=Attention, mlp=Mlp, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH, padding_idx=VOCAB - 2), nn.Embedding(16, WIDTH)
        self.blocks = nn.ModuleList(Block(attention(), mlp(), dropout) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.dropout = nn.Dropout(dropout)
        if tied:
            self.tokens.weight = self.head.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.dropout(self.norm(x)))

    def loss(self, batch):
        return F.cross_entropy(self(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[:, :-1])


def text(rows, index):
    """Lengths that 2 divides, and that it does not."""
    return torch.randint(VOCAB, (rows, 7 + index))


def gpt(trainer=None, kind=Gpt, **settings):
    return Case(partial(kind, **settings), text, trainer or {})


def trainer_for(settings, **options):
    """Without settings, on one device."""
    warnings.simplefilter("ignore")
    where = {"devices": 1}
    if settings is not None:
        strategy = PipeStrategy(**{"tensor_parallel_size": 2, "num_microbatches": 2} | settings)
        where = {"devices": dist.get_world_size(), "strategy": strategy}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "use_distributed_sampler": False, "num_sanity_val_steps": 1}
    return L.Trainer(**QUIET | defaults | where | options)


def fit(case, settings=None, seed_by_rank=False):
    torch.manual_seed(dist.get_rank() if seed_by_rank else 0)
    module, trainer = case.module(), trainer_for(settings, **case.trainer)
    trainer.fit(module, Data(case, 1))
    shares = {name for name, each in module.named_parameters() if isinstance(each, DTensor)}
    return held(module), logged(trainer), shares


def initial(case):
    torch.manual_seed(0)
    return held(case.module())


def assert_parity(ranks, size, case, seed_by_rank=False, **settings):
    with warnings.catch_warnings():
        expected, logs, _ = fit(case)
    results = ranks.run(size, fit, case, settings, seed_by_rank)
    assert_close(results, initial(case), expected, logs)
    assert any(shares for *_, shares in results)
    return results


def assert_parity_in_16_bits(results, start, expected, exact):
    """No further from one device than rounding takes that device from 32 bits, over all weights together."""

    def distance(one, other):
        return torch.cat([(one[name] - other[name]).flatten() for name in exact]).norm()

    found = {name: value for weights, *_ in results for name, value in weights.items()}
    error, rounding, moved = distance(found, expected), distance(expected, exact), distance(expected, start)
    assert error <= min(2 * rounding, moved / 20), f"off by {error:.1e}; rounding {rounding:.1e}, moved {moved:.1e}"


@cache
def hub_case(family, **changes):
    import transformers as hf

    from tests.parity import hub

    sizes = hub.SIZES | {"num_hidden_layers": 2, "vocab_size": hub.VOCAB, "num_key_value_heads": 2, "pad_token_id": 0}
    architecture = getattr(hf, f"{family}ForCausalLM")
    config = architecture.config_class(**sizes | {"eos_token_id": 2} | changes)
    return Case(partial(_wrapped, architecture, config), hub.text)


def _wrapped(architecture, config):
    from tests.parity import hub

    return hub.Wrapped(architecture(config))
