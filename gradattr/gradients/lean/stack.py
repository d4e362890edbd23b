"""Puts lean blocks in the place of a model's own, for one batch at a time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from gradattr.gradients.capture import Capture, Site
from gradattr.gradients.lean.block import Block, Pass
from gradattr.gradients.lean.kept import NO_PREFIX, Opening, shared_length
from gradattr.gradients.lean.layers import Outlet
from gradattr.gradients.lean.recognising import is_untouched
from gradattr.gradients.selection import Selection
from gradattr.gradients.survey import Survey
from gradattr.models.state import is_checkpointed, wrapped_forward


class LeanStack:
    def __init__(self, survey: Survey, selection: Selection, *, prefixes: bool) -> None:
        backbone: Any = survey.forward.backbone
        self._backbone = backbone
        self._forward, self._prefixes = survey.forward, prefixes
        self._places: Mapping[tuple[nn.Module, str], str] = selection.places
        eager = self._backbone.config._attn_implementation == "eager"
        self._blocks = [
            Block(module, fused_attention=not eager and module.self_attn not in survey.forward.fragile)
            for module in self._backbone.layers
        ]
        self.fused_attention = not (eager or survey.forward.fragile)
        inside = set(self._backbone.layers.modules())
        self.other_sites: list[Site] = [site for site in survey.sites if site.layer not in inside]
        self._last_ids = NO_PREFIX.ids

    def usable(self) -> bool:
        return is_untouched(self._forward)

    def forget(self) -> None:
        """Drop the prefix, which holds only while the model stays as it is."""
        self._last_ids = NO_PREFIX.ids
        for block in self._blocks:
            block.prefix = NO_PREFIX

    @contextmanager
    def attached(self, ids_ST: np.ndarray, capture: Capture) -> Iterator[None]:
        """The root, the blocks and all that lies around them are still called as modules, with their hooks."""
        opening = self._opening(ids_ST)
        current: list[Pass] = []

        def backbone_forward(_: Any, /, input_ids: Tensor, **__: Any) -> BaseModelOutputWithPast:
            # transformers' own would wait for the device here, to look for packed sequences.
            hidden_STF = self._backbone.embed_tokens(input_ids)
            positions = torch.arange(hidden_STF.shape[1], device=hidden_STF.device)[None]
            turns = self._backbone.rotary_emb(hidden_STF, position_ids=positions)
            current[:] = [Pass(Outlet(capture, self._places), opening, *(x_1TD[0, :, None, None] for x_1TD in turns))]
            for block in self._blocks:
                hidden_STF = block.module(hidden_STF, position_embeddings=turns, position_ids=positions)
            return BaseModelOutputWithPast(last_hidden_state=self._backbone.norm(hidden_STF))

        def block_forward(block: Block, recompute: bool, _: Any, /, hidden_STF: Tensor, **__: Any) -> Tensor:
            return block(current[0], hidden_STF, recompute=recompute)

        with ExitStack() as stack:
            stack.enter_context(wrapped_forward(self._backbone, backbone_forward))
            for block in self._blocks:
                own = partial(block_forward, block, is_checkpointed(block.module))
                stack.enter_context(wrapped_forward(block.module, own))
            yield

    def _opening(self, ids_ST: np.ndarray) -> Opening:
        # One position is always left to compute.
        shared = ids_ST[0, : shared_length(ids_ST[0, :-1], ids_ST) * self._prefixes]
        recurring, self._last_ids = shared_length(shared, self._last_ids), shared
        return Opening(shared, recurring)
