"""Training avoids the fused attention kernel where its gradients are wrong."""

import json

import pytest

import gradattr
from tests.tiny import tiny_model

ROWS = [{"input_ids": list(range(3 + start, 67 + start))} for start in range(4)]


@pytest.mark.parametrize("options", [{}, {"params": "lora", "activation_checkpointing": True}], ids=["full", "lora"])
def test_the_gradient_is_right_at_huge_attention_logits(tmp_path, options):
    model = tiny_model(attention_bias=True, rope_parameters={"rope_type": "default", "rope_theta": 1e30})
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.data[3] = layer.self_attn.k_proj.bias.data[3] = 1000
        layer.self_attn.k_proj.weight.data[3] = 0
    model.save_pretrained(tmp_path / "model")

    def gradient_norm(out, **more):
        gradattr.train(model=tmp_path / "model", data=ROWS, out=tmp_path / out, steps=1, **options, **more)
        return json.loads((tmp_path / out / "metrics.jsonl").read_text().splitlines()[0])["grad_norm"]

    assert gradient_norm("default") == pytest.approx(gradient_norm("eager", attention="eager"), rel=0.15)
