"""Measure what splitting the backward pass costs, and how much of it is deferred.

    python examples/benchmarks/split_backward.py [--device cuda] [--rounds 30]

Plain and split passes alternate, and the figures are medians over the pairs. On the CPU they are in processor time of
one thread, which other programs disturb less than elapsed time. Each pass has `--in-flight` microbatches: their input
gradients come first and their weight gradients after, as in a pipeline.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lightning_pipe.runtime.allocator import keep_freed_memory
from lightning_pipe.runtime.backward.passes import input_backward, whole_backward

HEADS, VOCABULARY = 4, 8192


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(hidden)
        self.qkv = nn.Linear(hidden, 3 * hidden)
        self.out = nn.Linear(hidden, hidden)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class HeadWithLoss(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, VOCABULARY, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        logits = self.head(x).flatten(0, 1)
        return F.cross_entropy(logits, torch.randint(VOCABULARY, (len(logits),), device=x.device))


class Arrival(torch.autograd.Function):
    """Stands for a tensor received from the previous stage."""

    @staticmethod
    def forward(ctx, anchor: Tensor, payload: Tensor) -> Tensor:
        return payload.clone()

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[None, None]:
        return None, None


def cuda_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def time_pass(stage: nn.Module, x: Tensor, count: int, split: bool, clock: Callable[[], float]) -> tuple[float, float]:
    """The seconds that `count` backward passes take in all, and in their deferred halves."""
    anchor = torch.zeros((), requires_grad=True)
    graphs = []
    for _ in range(count):
        received = Arrival.apply(anchor, x)
        output = stage(received)
        graphs.append(([get_gradient_edge(output)], [torch.randn_like(output)], [received.grad_fn]))
    del received, output
    deferred = []
    start = clock()
    while graphs:
        if split:
            deferred.append(input_backward(*graphs.pop(0)))
        else:
            whole_backward(*graphs.pop(0)[:2])
    middle = clock()
    for finish in deferred:
        finish()
    end = clock()
    return end - start, end - middle


def compare(stage: nn.Module, x: Tensor, count: int, rounds: int) -> tuple[float, float, float]:
    """The seconds of one plain backward, the ratio of split to plain, and the deferred share of the split."""
    clock = cuda_clock if x.is_cuda else time.process_time
    samples = []
    for index in range(-2, rounds):  # Two rounds warm up.
        order = (False, True) if index % 2 else (True, False)
        times = {split: time_pass(stage, x, count, split, clock) for split in order}
        (plain, _), (total, deferred) = times[False], times[True]
        samples.append((plain / count, total / plain, deferred / total))
    seconds, ratio, share = map(median, zip(*samples[2:]))
    return seconds, ratio, share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--in-flight", type=int, default=1)
    parser.add_argument("--shape", type=int, nargs=3, default=(2, 128, 256), metavar=("ROWS", "TOKENS", "HIDDEN"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()  # as the strategy does
    torch.manual_seed(0)
    x = torch.randn(args.shape, device=args.device)
    hidden = x.shape[-1]
    stages = {
        "2 blocks": [Block] * 2,
        "4 blocks": [Block] * 4,
        "head and loss": [HeadWithLoss],
        "2 blocks, head and loss": [Block, Block, HeadWithLoss],
    }
    print(f"{'stage':<26}{'plain ms':>10}{'split/plain':>13}{'deferred':>10}")
    for name, layers in stages.items():
        stage = nn.Sequential(*[layer(hidden) for layer in layers]).to(args.device)
        seconds, ratio, share = compare(stage, x, args.in_flight, args.rounds)
        print(f"{name:<26}{seconds * 1e3:>10.1f}{ratio:>13.3f}{share:>10.0%}")


if __name__ == "__main__":
    main()
