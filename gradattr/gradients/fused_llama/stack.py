"""Swaps the fused blocks in for a model's own blocks, one batch at a time, after checking that they agree.

The collector calls `fuse_blocks` once, and `per_example.py` runs each batch inside `FusedStack.attached`. Shape
suffixes: S sequences, T positions, F hidden features.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.gradients.attention import Window
from gradattr.gradients.capture import GradientCapture, HookedLayer
from gradattr.gradients.forward import TOLERANCE, ForwardPass, LogitMask, probe_batch
from gradattr.gradients.fused_llama.block import BlockCapture, BlockInputs, FusedBlock
from gradattr.gradients.fused_llama.eligibility import find_obstacle
from gradattr.gradients.layer_map import LayerMap
from gradattr.gradients.parameters import Location, SelectedParameters
from gradattr.models.distributed.sharded import reshard
from gradattr.models.memory import upload
from gradattr.models.state import is_checkpointed, wrapped_forward
from gradattr.utils.console import note_on_every_rank


def not_fused_note(reason: str) -> str:
    """Return the note that tells the user why the fused Llama backward is not used."""
    return f"Not using the faster fused Llama backward for this model, because {reason}. The results are the same."


@dataclass
class SelfCheckResult:
    """The outcome of the comparisons so far. The worker threads' copies of a `FusedStack` share it."""

    positions: int = 0  # the longest sequence that was compared
    windows: tuple[int | None, ...] = ()  # each block's sliding window
    failure: str | None = None


class FusedStack:
    """The fused versions of all of a model's blocks."""

    def __init__(self, layer_map: LayerMap, selection: SelectedParameters) -> None:
        backbone: Any = layer_map.forward.backbone
        self._backbone = backbone
        self._forward = layer_map.forward
        self._places: Mapping[Location, str] = selection.locations
        eager = self._backbone.config._attn_implementation == "eager"
        self._blocks = [
            FusedBlock(module, fused_attention=not eager and module.self_attn not in layer_map.forward.fragile)
            for module in self._backbone.layers
        ]
        self.fused_attention = not (eager or layer_map.forward.fragile)
        inside = set(self._backbone.layers.modules())
        # Layers outside the blocks, such as the embedding and the head, keep their hooks.
        self.hooked_outside: list[HookedLayer] = [
            hooked for hooked in layer_map.hooked_layers if hooked.layer not in inside
        ]
        self.verified = SelfCheckResult()

    def covers(self, positions: int) -> bool:
        """Return whether a batch of this length can run without another check."""
        return self.verified.failure is None and positions <= self.verified.positions

    def may_run(self, ids_ST: np.ndarray) -> bool:
        """Return whether this batch can use the fused blocks. If it is the longest yet, its first row is checked."""
        already_failed = self.verified.failure is not None
        self.verified.failure = self.verified.failure or self._find_obstacle()
        needs_check = self.verified.failure is None and not self.covers(ids_ST.shape[1])
        # Sharded ranks must all make the pass or none.
        if self._forward.max_over_ranks(int(needs_check)):
            self.check(ids_ST[:1], backward=False)
        if self.verified.failure is not None and not already_failed:
            note_on_every_rank(not_fused_note(self.verified.failure))
        return self.verified.failure is None

    def check(self, ids_ST: np.ndarray, *, backward: bool) -> None:
        """Compare the fused blocks with the model's on these ids, and record the outcome in `verified`."""
        verified, forward = self.verified, self._forward
        blocks = [] if verified.failure else self._blocks
        windows, failure = _compare_blocks(forward, blocks, ids_ST, backward=backward)
        verified.failure = verified.failure or failure
        if ids_ST.shape[1] > verified.positions:
            verified.positions, verified.windows = ids_ST.shape[1], windows

    def forget(self) -> None:
        """Discard the earlier checks, because the model may have changed."""
        self.verified.positions = 0

    @contextmanager
    def attached(self, capture: GradientCapture) -> Iterator[None]:
        """Run the fused blocks within this context. Everything around the blocks, including hooks, runs as usual."""
        block_capture = BlockCapture(capture, self._places)

        def backbone_forward(run: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A 4-D mask is passed on unread. Without one, transformers builds its own and waits for the device.
            return run(*args, **kwargs | {"attention_mask": torch.empty(0, 0, 0, 0)})

        def block_forward(
            block: FusedBlock, window: int | None, recompute: bool, _: Any, /, x_STF: Tensor, **kwargs: Any
        ) -> Tensor:
            inputs = BlockInputs.of(block_capture, window, kwargs["position_embeddings"])
            return block(inputs, x_STF, recompute=recompute)

        with ExitStack() as stack:
            stack.enter_context(wrapped_forward(self._backbone, backbone_forward))
            for block, window in zip(self._blocks, self.verified.windows, strict=True):
                fused_forward = partial(block_forward, block, window, is_checkpointed(block.module))
                stack.enter_context(wrapped_forward(block.module, fused_forward))
            yield

    def _find_obstacle(self) -> str | None:
        same = list(self._backbone.layers) == [block.module for block in self._blocks]
        return find_obstacle(self._forward) if same else "its blocks were replaced"


def fuse_blocks(layer_map: LayerMap, selection: SelectedParameters) -> FusedStack | str:
    """Return checked fused blocks for the model, or the reason why it cannot use them."""
    forward = layer_map.forward
    backbone: Any = forward.backbone
    if backbone is None or not forward.masks_logits:
        return "it cannot compute its logits in parts"
    reason = find_obstacle(forward)
    inside = set() if reason else set(backbone.layers.modules())
    with_rule = {hooked.layer for hooked in layer_map.hooked_layers}
    for (layer, _), name in selection.locations.items():
        if layer in inside and (layer not in with_rule or name in layer_map.repeated):
            reason = f"{name} is used more than once, or not by its layer"
    # Sharded ranks must all make the self-check or none, and one of them may have a hook that the others lack.
    if forward.max_over_ranks(int(reason is not None)):
        return reason or "another rank cannot use it"
    stack = FusedStack(layer_map, selection)
    stack.check(probe_batch(forward.model).ids_ST, backward=True)
    if forward.max_over_ranks(int(stack.verified.failure is not None)):
        return stack.verified.failure or "another rank cannot use it"
    return stack


@torch.no_grad()
def _compare_blocks(
    forward: ForwardPass, blocks: Sequence[FusedBlock], ids_ST: np.ndarray, *, backward: bool
) -> tuple[tuple[int | None, ...], str | None]:
    """Run each block both ways. Returns each block's sliding window, and the first mismatch or None."""
    capture = BlockCapture(GradientCapture([], {}, lambda *_: None, len(ids_ST), ids_ST.shape), {})
    windows: dict[FusedBlock, int | None] = {}
    matches: dict[FusedBlock, Tensor] = {}

    def run_both(block: FusedBlock, run: Any, /, x_STF: Tensor, **kwargs: Any) -> Tensor:
        with torch.set_grad_enabled(backward):
            leaf_STF = x_STF.detach().requires_grad_(backward)
            original_STF = run(leaf_STF, **kwargs)
        windows[block] = _window_of(kwargs.get("attention_mask"))
        inputs = BlockInputs.of(capture, windows[block], kwargs["position_embeddings"])
        y_TSF, saved, attention = block.forward(x_STF.transpose(0, 1), inputs)
        matches[block] = _is_close(y_TSF.transpose(0, 1), original_STF, x_STF)
        if backward:
            g_STF = torch.randn(x_STF.shape, generator=torch.Generator().manual_seed(0)).to(x_STF)
            g_input_TSF = block.backward(
                g_STF.transpose(0, 1).contiguous(), saved, attention, inputs, needs_input_grad=True
            )
            assert g_input_TSF is not None
            (expected_STF,) = torch.autograd.grad(original_STF, leaf_STF, g_STF)
            matches[block] &= _is_close(g_input_TSF.transpose(0, 1), expected_STF, g_STF)
        return original_STF.detach()

    first_ST = np.zeros(ids_ST.shape, bool)
    first_ST[0, 0] = True
    with forward.attention_kernels(ids_ST.shape[1]), ExitStack() as stack:
        for block in blocks:
            stack.enter_context(wrapped_forward(block.module, partial(run_both, block)))
        forward.logits(upload(ids_ST, forward.device), LogitMask.of(first_ST, forward.device))
    reshard(forward.model)
    mismatch = next((index for index, block in enumerate(blocks) if not matches.get(block, False)), None)
    failure = None if mismatch is None else f"block {mismatch} gives a different result on {ids_ST.shape[1]:,} tokens"
    return tuple(map(windows.get, blocks)), failure


def _window_of(mask: Window | Tensor | None) -> int | None:
    """Read the size of the sliding window from the mask that the model passed to a block."""
    if not isinstance(mask, Tensor):
        return None if mask is None else mask.size
    last_T = mask[0, 0, -1]
    visible = int((last_T if last_T.dtype == torch.bool else last_T == 0).sum())
    return visible if 0 < visible < len(last_T) else None


def _is_close(fused_STF: Tensor, original_STF: Tensor, residual_STF: Tensor) -> Tensor:
    """Compare two block outputs at every position, relative to what the block adds to the residual stream."""
    error, change, size = (
        x.float().norm(dim=-1) for x in (fused_STF - original_STF, original_STF - residual_STF, original_STF)
    )
    return (error <= TOLERANCE[original_STF.dtype] * change + 4 * torch.finfo(original_STF.dtype).eps * size).all()
