"""A float32 Triton kernel with a hand-written backward. Only the GPU tests import it."""

import torch
import triton
import triton.language as tl


@triton.jit
def scaled_product(left, right, out, scale, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    product = tl.load(left + at, at < count).to(tl.float32) * tl.load(right + at, at < count).to(tl.float32)
    tl.store(out + at, scale * product, at < count)


def launch(left, right, scale):
    out = torch.empty_like(left)
    scaled_product[(triton.cdiv(out.numel(), 256),)](
        left.contiguous(), right.contiguous(), out, scale, out.numel(), 256
    )
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return launch(x, x, 1.0)

    @staticmethod
    def backward(ctx, grad):
        return launch(*ctx.saved_tensors, grad, ctx.slope), None
