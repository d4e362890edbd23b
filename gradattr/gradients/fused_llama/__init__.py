"""The fused Llama backward: a hand-written pass through Llama-like blocks that does less work than autograd.

`eligibility.py` says which models it applies to, `stack.py` checks it and swaps it in for a batch, and `block.py`
and `attention.py` hold the arithmetic. It gives the same gradients as the hooks in `capture.py`.
"""

from gradattr.gradients.fused_llama.stack import FusedStack, fuse_blocks, not_fused_note

__all__ = ["FusedStack", "fuse_blocks", "not_fused_note"]
