"""SwiGLU in Triton, as Liger has it: the backward pass writes over the saved tensors. Needs Triton to be imported."""

import torch
import triton
import triton.language as tl

BLOCK = 256


@triton.jit
def _forward(gates, ups, results, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.load(gates + at, at < count).to(tl.float32), tl.load(ups + at, at < count).to(tl.float32)
    tl.store(results + at, gate * tl.sigmoid(gate) * up, at < count)


@triton.jit
def _backward(gates, ups, grads, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.load(gates + at, at < count).to(tl.float32), tl.load(ups + at, at < count).to(tl.float32)
    grad, share = tl.load(grads + at, at < count).to(tl.float32), tl.sigmoid(gate)
    tl.store(gates + at, grad * up * share * (1 + gate * (1 - share)), at < count)
    tl.store(ups + at, grad * gate * share, at < count)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate := gate.contiguous(), up := up.contiguous())
        _forward[(triton.cdiv(gate.numel(), BLOCK),)](gate, up, result := torch.empty_like(gate), gate.numel(), BLOCK)
        return result

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        _backward[(triton.cdiv(gate.numel(), BLOCK),)](gate, up, grad.contiguous(), gate.numel(), BLOCK)
        return gate, up
