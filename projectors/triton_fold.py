"""`Fold` as one GPU kernel, which reads its input once. In torch's own operations it takes three to five times as long.

Shape suffixes: B rows, T tokens, N the folded axis, W buckets.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_LINES, _BUCKETS = 2, 256  # what one program of the kernel writes


def fold(x_BTN: Tensor, out_BTW: Tensor, shifts: Tensor, signs: Tensor | None, *, accumulate: bool) -> None:
    """Write the fold of `x_BTN` to `out_BTW`, or add it with `accumulate`. The sum is taken in float32."""
    rows, tokens, size = x_BTN.shape
    width = out_BTW.shape[-1]
    grid = (triton.cdiv(rows * tokens, _LINES), triton.cdiv(width, _BUCKETS))
    sizes = (rows * tokens, tokens, size, width, *x_BTN.stride(), *out_BTW.stride()[:2])
    with torch.cuda.device(x_BTN.device):
        _fold_kernel[grid](x_BTN, out_BTW, shifts, signs, *sizes, accumulate, _LINES, _BUCKETS)


# Triton would otherwise compile again for each size that is 1 or a multiple of 16.
@triton.jit(
    do_not_specialize=["line_count", "tokens", "size", "width"]
    + ["x_row_stride", "x_token_stride", "out_row_stride", "out_token_stride"],
    do_not_specialize_on_alignment=["x", "out"],
)
def _fold_kernel(  # type: ignore[no-untyped-def]
    x,
    out,
    shifts,
    signs,
    line_count,
    tokens,
    size,
    width,
    x_row_stride,
    x_token_stride,
    x_stride,
    out_row_stride,
    out_token_stride,
    ACCUMULATE: tl.constexpr,
    LINES: tl.constexpr,
    BUCKETS: tl.constexpr,
):
    lines = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    buckets = tl.program_id(1) * BUCKETS + tl.arange(0, BUCKETS)[None, :]
    x += lines // tokens * x_row_stride + lines % tokens * x_token_stride
    out += lines // tokens * out_row_stride + lines % tokens * out_token_stride + buckets
    is_written = (lines < line_count) & (buckets < width)
    total = tl.zeros((LINES, BUCKETS), tl.float32)
    for block in range(tl.cdiv(size, width)):
        offsets = buckets - tl.load(shifts + block).to(tl.int32)
        coordinates = block * width + tl.where(offsets < 0, offsets + width, offsets)
        exists = (coordinates < size) & (buckets < width)
        values = tl.load(x + coordinates.to(tl.int64) * x_stride, is_written & exists, 0.0).to(tl.float32)
        if signs is not None:
            values *= tl.load(signs + coordinates, exists, 0.0)
        total += values
    if ACCUMULATE:
        total += tl.load(out, is_written)
    tl.store(out, total, is_written)
