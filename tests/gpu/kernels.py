"""Stand-ins for CUDA kernels, with the habits of flash-attn's and Liger's. They run on any device."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.gpu.devices import unnoticed


def overwrite(tensor, values):
    """As Triton does it, without a new version."""
    tensor.data.copy_(values)
    return tensor


class Norm(torch.autograd.Function):
    """An RMS norm that writes its input gradient over the incoming one."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        normed, inner = x * scale, grad * weight
        of_weight = (grad * normed).sum_to_size(weight.shape)
        return overwrite(grad, scale * (inner - normed * (inner * normed).mean(-1, keepdim=True))), of_weight


class Gate(torch.autograd.Function):
    """SwiGLU, which writes the gradients of its inputs over those inputs."""

    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        of_gate, of_up = torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)
        return overwrite(gate, of_gate), overwrite(up, of_up)


class Squash(torch.autograd.Function):
    """A tanh that writes its input gradient over its saved result."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.tanh())
        return result

    @staticmethod
    def backward(ctx, grad):
        (result,) = ctx.saved_tensors
        return overwrite(result.detach(), grad * (1 - result.square()))


class Total(torch.autograd.Function):
    """A summed loss that scales its incoming gradient in place."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * overwrite(grad, 2 * grad)


class Overwriting(nn.Module):
    """One gradient goes to `side` and then to the norm, and the next block's products read the result of `Squash`."""

    def __init__(self, width, gating=Gate):
        super().__init__()
        self.gating, self.gain = gating, nn.Parameter(torch.ones(width))
        self.gate, self.up, self.down, self.side = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x):
        gated = self.down(self.gating.apply(self.gate(x), self.up(x)))
        return Squash.apply(Norm.apply(x + gated, self.gain) + self.side(x))


@torch.library.custom_op("stand_in::dropout_mask", mutates_args=())
def dropout_mask(like: Tensor, rate: float) -> Tensor:
    """Like flash-attn's operators, it draws and has no tag that says so."""
    return torch.empty_like(like).bernoulli_(1 - rate) / (1 - rate) if rate else torch.ones_like(like)


dropout_mask.register_fake(lambda like, rate: torch.empty_like(like))


def _attend(q, k, v, starts):
    """Causal, within each document of (tokens, heads, width)."""
    q, k, v = (each.transpose(0, 1).repeat_interleave(q.shape[1] // each.shape[1], 0) for each in (q, k, v))
    parts = [[each[:, start:stop] for each in (q, k, v)] for start, stop in pairwise(starts)]
    return torch.cat([F.scaled_dot_product_attention(*part, is_causal=True) for part in parts], 1).transpose(0, 1)


def _on_host(starts):
    """A real kernel reads them on the device, so no host waits."""
    with unnoticed():
        return starts.tolist()


@torch.library.custom_op("stand_in::attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Tensor:
    return _attend(q, k, v, _on_host(starts)).contiguous()


attention.register_fake(lambda q, k, v, starts: q.new_empty(q.shape))


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, starts, rate):
        if starts is None:
            starts = torch.arange(0, q.shape[0] * q.shape[1] + 1, q.shape[1], device=q.device)
        result = attention(*(each.flatten(0, -3) for each in (q, k, v)), starts).view(q.shape)
        ctx.save_for_backward(q, k, v, starts, mask := dropout_mask(result, rate))
        return result * mask

    @staticmethod
    def backward(ctx, grad):
        *inputs, starts, mask = ctx.saved_tensors
        with torch.enable_grad():
            leaves = [each.detach().requires_grad_() for each in inputs]
            result = _attend(*(each.flatten(0, -3) for each in leaves), _on_host(starts)).reshape(grad.shape)
        return *torch.autograd.grad(result, leaves, grad * mask), None, None


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    return Flash.apply(q, k, v, None, dropout_p)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
):
    return Flash.apply(q, k, v, cu_seqlens_q, dropout_p)


@contextmanager
def as_flash_attention():
    """transformers takes the stand-ins for flash-attn."""
    from transformers import modeling_flash_attention_utils as flash

    found = flash_attn_func, flash_attn_varlen_func, None, flash._pad_input, flash._unpad_input
    with mock.patch.object(flash, "_lazy_imports", lambda *_, **__: found):
        flash.lazy_import_flash_attention("flash_attention_2")  # as building a model does
        yield
