"""Retraining an adapter on the upper blocks of a Llama, without running the frozen ones below it again and again."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaModel


@contextmanager
def cached_lower_blocks(count: int):
    """Each row's state after the first `count` blocks is computed once. Rows must be padded on the right, with 0."""
    forward, states = LlamaModel.forward, {}

    def with_modules(model, modules, **inputs):
        with patch.dict(model._modules, modules):
            return forward(model, **inputs)

    def upper_forward(model, input_ids=None, **inputs):
        if input_ids is None or inputs.get("use_cache"):
            return forward(model, input_ids=input_ids, **inputs)
        rows = [tuple(ids[: max(ids.nonzero().flatten().tolist(), default=0) + 1].tolist()) for ids in input_ids]
        if not all(row in states for row in rows):
            lower = {"layers": model.layers[:count], "norm": torch.nn.Identity()}
            with torch.no_grad():
                hidden = with_modules(model, lower, input_ids=input_ids, use_cache=False).last_hidden_state
            states.update({row: item[: len(row)].clone() for row, item in zip(rows, hidden, strict=True)})
        hidden = pad_sequence([states[row] for row in rows], batch_first=True)
        hidden = torch.nn.functional.pad(hidden, (0, 0, 0, input_ids.shape[1] - hidden.shape[1]))
        return with_modules(model, {"layers": model.layers[count:]}, **inputs | {"inputs_embeds": hidden})

    with patch.object(LlamaModel, "forward", upper_forward):
        yield
