"""Puts fused blocks in the place of a model's own, one batch at a time, once they have passed the self-check."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradattr.gradients.attention import Window
from gradattr.gradients.capture import Capture, HookedLayer
from gradattr.gradients.forward import TOLERANCE, Forward, LogitMask, probe_batch
from gradattr.gradients.fused_llama.block import BlockCapture, BlockInputs, FusedBlock
from gradattr.gradients.fused_llama.eligibility import obstacle
from gradattr.gradients.layer_map import LayerMap
from gradattr.gradients.parameters import Place, SelectedParameters
from gradattr.models.memory import upload
from gradattr.models.sharded import reshard
from gradattr.models.state import is_checkpointed, wrapped_forward
from gradattr.utils.console import alarm


def own_blocks_note(reason: str) -> str:
    return f"The model's own blocks are run, not the faster and smaller fused Llama backward, since {reason}."


@dataclass
class SelfCheckResult:
    """What the self-check has shown so far. The worker threads' copies of a stack share it."""

    positions: int = 0
    windows: tuple[int | None, ...] = ()
    failure: str | None = None


class FusedStack:
    def __init__(self, layer_map: LayerMap, selection: SelectedParameters) -> None:
        backbone: Any = layer_map.forward.backbone
        self._backbone = backbone
        self._forward = layer_map.forward
        self._places: Mapping[Place, str] = selection.places
        eager = self._backbone.config._attn_implementation == "eager"
        self._blocks = [
            FusedBlock(module, fused_attention=not eager and module.self_attn not in layer_map.forward.fragile)
            for module in self._backbone.layers
        ]
        self.fused_attention = not (eager or layer_map.forward.fragile)
        inside = set(self._backbone.layers.modules())
        self.hooked_outside: list[HookedLayer] = [
            hooked for hooked in layer_map.hooked_layers if hooked.layer not in inside
        ]
        self.verified = SelfCheckResult()

    def covers(self, positions: int) -> bool:
        """Whether a batch of this length needs no further check."""
        return self.verified.failure is None and positions <= self.verified.positions

    def may_run(self, ids_ST: np.ndarray) -> bool:
        """No batch runs on fused blocks before they have matched the model's own on a row that is as long."""
        failed = self.verified.failure is not None
        self.verified.failure = self.verified.failure or self._obstacle()
        due = self.verified.failure is None and not self.covers(ids_ST.shape[1])
        # Sharded ranks must all make the pass or none.
        if self._forward.max_over_ranks(int(due)):
            self.check(ids_ST[:1], backward=False)
        if self.verified.failure is not None and not failed:
            alarm(own_blocks_note(self.verified.failure))
        return self.verified.failure is None

    def check(self, ids_ST: np.ndarray, *, backward: bool) -> None:
        verified, forward = self.verified, self._forward
        blocks = [] if verified.failure else self._blocks
        windows, failure = _compare_blocks(forward, blocks, ids_ST, backward=backward)
        verified.failure = verified.failure or failure
        if ids_ST.shape[1] > verified.positions:
            verified.positions, verified.windows = ids_ST.shape[1], windows

    def forget(self) -> None:
        """What was checked holds only while the model stays as it is."""
        self.verified.positions = 0

    @contextmanager
    def attached(self, capture: Capture) -> Iterator[None]:
        """Only the insides of the blocks are replaced. All around them is the model's own code, with its hooks."""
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
                own = partial(block_forward, block, window, is_checkpointed(block.module))
                stack.enter_context(wrapped_forward(block.module, own))
            yield

    def _obstacle(self) -> str | None:
        same = list(self._backbone.layers) == [block.module for block in self._blocks]
        return obstacle(self._forward) if same else "its blocks were exchanged"


def fuse_blocks(layer_map: LayerMap, selection: SelectedParameters) -> FusedStack | str:
    """Or the reason why the model's own blocks must run. The rows are the same either way."""
    forward = layer_map.forward
    backbone: Any = forward.backbone
    if backbone is None or not forward.masks_logits:
        return "it cannot give its logits in parts"
    reason = obstacle(forward)
    inside = set() if reason else set(backbone.layers.modules())
    with_rule = {hooked.layer for hooked in layer_map.hooked_layers}
    for (layer, _), name in selection.places.items():
        if layer in inside and (layer not in with_rule or name in layer_map.repeated):
            reason = f"{name} is used more than once, or not by its layer"
    # Sharded ranks must all make the self-check or none, and one of them may have a hook that the others lack.
    if forward.max_over_ranks(int(reason is not None)):
        return reason or "another rank must run them"
    stack = FusedStack(layer_map, selection)
    stack.check(probe_batch(forward.model).ids_ST, backward=True)
    if forward.max_over_ranks(int(stack.verified.failure is not None)):
        return stack.verified.failure or "another rank must run them"
    return stack


@torch.no_grad()
def _compare_blocks(
    forward: Forward, blocks: Sequence[FusedBlock], ids_ST: np.ndarray, *, backward: bool
) -> tuple[tuple[int | None, ...], str | None]:
    """Each block's sliding window, read from the mask that the model gave it, and what failed, if anything."""
    capture = BlockCapture(Capture([], {}, lambda *_: None, len(ids_ST), ids_ST.shape), {})
    windows: dict[FusedBlock, int | None] = {}
    verdicts: dict[FusedBlock, Tensor] = {}

    def both(block: FusedBlock, run: Any, /, x_STF: Tensor, **kwargs: Any) -> Tensor:
        with torch.set_grad_enabled(backward):
            leaf_STF = x_STF.detach().requires_grad_(backward)
            own_STF = run(leaf_STF, **kwargs)
        windows[block] = _window_of(kwargs.get("attention_mask"))
        inputs = BlockInputs.of(capture, windows[block], kwargs["position_embeddings"])
        y_TSF, saved, attention = block.forward(x_STF.transpose(0, 1), inputs)
        verdicts[block] = _is_close(y_TSF.transpose(0, 1), own_STF, x_STF)
        if backward:
            g_STF = torch.randn(x_STF.shape, generator=torch.Generator().manual_seed(0)).to(x_STF)
            ours_TSF = block.backward(g_STF.transpose(0, 1).contiguous(), saved, attention, inputs, further=True)
            assert ours_TSF is not None
            (expected_STF,) = torch.autograd.grad(own_STF, leaf_STF, g_STF)
            verdicts[block] &= _is_close(ours_TSF.transpose(0, 1), expected_STF, g_STF)
        return own_STF.detach()

    first_ST = np.zeros(ids_ST.shape, bool)
    first_ST[0, 0] = True
    with forward.own_attention(ids_ST.shape[1]), ExitStack() as stack:
        for block in blocks:
            stack.enter_context(wrapped_forward(block.module, partial(both, block)))
        forward.logits(upload(ids_ST, forward.device), LogitMask.of(first_ST, forward.device))
    reshard(forward.model)
    wrong = next((index for index, block in enumerate(blocks) if not verdicts.get(block, False)), None)
    failure = None if wrong is None else f"block {wrong} gives other numbers on {ids_ST.shape[1]:,} tokens"
    return tuple(map(windows.get, blocks)), failure


def _window_of(mask: Window | Tensor | None) -> int | None:
    if not isinstance(mask, Tensor):
        return None if mask is None else mask.size
    last_T = mask[0, 0, -1]
    seen = int((last_T if last_T.dtype == torch.bool else last_T == 0).sum())
    return seen if 0 < seen < len(last_T) else None


def _is_close(ours_STF: Tensor, own_STF: Tensor, residual_STF: Tensor) -> Tensor:
    """At every position, measured by what the block adds to the residual stream."""
    error, change, size = (x.float().norm(dim=-1) for x in (ours_STF - own_STF, own_STF - residual_STF, own_STF))
    return (error <= TOLERANCE[own_STF.dtype] * change + 4 * torch.finfo(own_STF.dtype).eps * size).all()
