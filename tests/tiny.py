"""Tiny random models and a tokenizer that need no download."""

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = len(SPECIAL) + 256


def tiny_tokenizer(chat_template=CHATML):
    """One token a byte. As in SmolLM2-Instruct, the end-of-turn token is also EOS and the pad token."""
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=chat_template
    )


def tiny_model(family="llama", seed=0, **settings):
    """Every parameter is random, norms and biases too, so that no mistake hides behind a 0 or a 1."""
    shared = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    shared |= {"pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 512}
    by_family = {
        "gpt2": {},
        "bloom": {},
        "gpt_neox": {"intermediate_size": 48},
        "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    }.get(family, {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shared | by_family | settings))
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_tiny(folder, family="llama", seed=0, **settings):
    tiny_model(family, seed, **settings).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def token_rows(count, seed=0, longest=24):
    """Pre-tokenized rows of uneven lengths, with gaps in their labels and the padding id among their tokens."""
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        ids = random.integers(0, VOCABULARY, random.integers(4, longest + 1))
        ids[random.integers(len(ids) - 1)] = 2
        labelled = random.random(len(ids)) < 0.6
        labelled[random.integers(1, len(ids))] = True
        rows.append({"input_ids": ids.tolist(), "labels": np.where(labelled, ids, -100).tolist()})
    return rows
