"""Sampling gives the replies of transformers' `generate`, although it skips repeated prompts and finished replies."""

import pytest
import torch
from transformers import GenerationConfig

from gradattr.evaluation.sampling.generation import generate_tokens
from tests.exact import with_lora
from tests.gradients.test_families import LINEAR_ATTENTION
from tests.models.support import multimodal_model
from tests.tiny import tiny_model

PROMPTS = [*[[5, 9, 2, 7, 8, 30, 41]] * 3, [11, 12, 13], *[[0, 20]] * 2]
STOPS = list(range(3, 259, 9))  # so many that the replies end at different steps
LIMIT = 10
MODELS = {
    **{family: lambda family=family: tiny_model(family) for family in ("llama", "gpt2", "opt", "bloom", "mamba")},
    "cache that is dropped": lambda: tiny_model("phi3", original_max_position_embeddings=10),
    "cache with extra state": lambda: tiny_model("minimax", num_local_experts=2, block_size=4),
    "cache that cannot be reordered": lambda: tiny_model("xlstm", num_heads=2, chunk_size=4, hidden_size=128),
    "experts": lambda: tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=1),
    "sliding window": lambda: tiny_model("gemma2", sliding_window=4),
    "linear attention": lambda: tiny_model("qwen3_5_text", **LINEAR_ATTENTION),
    "multimodal": lambda: multimodal_model("qwen3_5"),
    "adapter": lambda: with_lora(tiny_model()),
}


def from_transformers(model, temperature):
    width = max(map(len, PROMPTS))
    padded = torch.tensor([[-1] * (width - len(ids)) + ids for ids in PROMPTS])
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    settings = GenerationConfig(max_new_tokens=LIMIT, eos_token_id=STOPS, pad_token_id=STOPS[0], **sampling)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        output = model.generate(
            input_ids=padded.clamp(min=0), attention_mask=(padded >= 0).long(), generation_config=settings
        )
    replies = output[:, width:].tolist()
    return [ids[: next((at + 1 for at, token in enumerate(ids) if token in STOPS), LIMIT)] for ids in replies]


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("name", MODELS)
def test_replies_are_those_of_transformers(name, temperature):
    model = MODELS[name]().eval()
    replies = generate_tokens(model, PROMPTS, STOPS, limit=LIMIT, temperature=temperature, seed=3)
    assert replies == from_transformers(model, temperature)
    assert not temperature or len(set(map(len, replies))) > 1


def test_each_prompt_is_read_once_and_a_finished_reply_is_not_continued():
    model, shapes = tiny_model(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    replies = generate_tokens(model, PROMPTS, STOPS, limit=LIMIT, temperature=1, seed=3)
    assert shapes[0] == (3, 7)
    assert sum(shape.numel() for shape in shapes[1:]) == sum(len(reply) - 1 for reply in replies)
