"""One thing changes between two runs. The second equals a fresh one or is refused, and a harmless change resumes."""

import json
import random
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import gradattr
from gradattr import GradattrError
from tests.collector_internals import interrupt_once, watch_batches
from tests.data.support import jsonl, written
from tests.tiny import CHATML, tiny_model, tiny_tokenizer

WORDS = ["a", "bee", "the deep blue sea", "d", "elephant's ear", "fig"]
ROWS = [{"prompt": f"Say {word}.", "completion": word, "id": at} for at, word in enumerate(WORDS)]
LONGEST = 63  # tokens


def edit(path, key, value):
    inner = content = json.loads(Path(path).read_text())
    *parents, last = key.split(".")
    for name in parents:
        inner = inner[name]
    inner[last] = value
    Path(path).write_text(json.dumps(content))


def save_adapter(seed):
    torch.manual_seed(seed)
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained("model"), config).save_pretrained("adapter")


def nudge_a_weight(run):
    model = AutoModelForCausalLM.from_pretrained("model")
    model.model.norm.weight.data = model.model.norm.weight.data + 0.01
    shutil.rmtree("model")
    model.save_pretrained("model")


def swap_two_tokens(run):
    vocabulary = json.loads(Path("words/tokenizer.json").read_text())["model"]["vocab"]
    edit("words/tokenizer.json", "model.vocab", vocabulary | {"a": vocabulary["e"], "e": vocabulary["a"]})


def move_everything(run):
    for key, place in (("model", "elsewhere"), ("data", "other.jsonl"), ("tokenizer", "other words")):
        run[key] = str(Path(run[key]).rename(place))


def scaled_loss(model, batch, scale, shift=0.0):
    return scale * model(**batch).loss + shift


def mlp(run):
    return run["model"].model.layers[1].mlp


def config(key, value):
    return lambda run: edit("model/config.json", key, value)


def option(**options):
    return lambda run: run.update(options)


def data(rows):
    return lambda run: written(Path("rows.jsonl"), jsonl(rows))


def steer(run, by):
    run["hooks"] = [mlp(run).register_forward_hook(lambda module, inputs, output: output + by)]


def steer_harder(run):
    run["hooks"][0].remove()
    steer(run, 0.2)


def on_an_adapter(run):
    save_adapter(0)
    run["adapter"] = "adapter"


def live(run):
    run["model"] = AutoModelForCausalLM.from_pretrained("model")


def steered(run):
    live(run)
    steer(run, 0.1)


def with_loss_fn(run):
    run["loss_fn"] = partial(scaled_loss, scale=1.0)


def plain(run):
    pass


# What the first run is, and the change. After these, targets may not be scored against the first run's rows.
OF_THE_MODEL = {
    "a weight": (plain, nudge_a_weight),
    "activation": (plain, config("hidden_act", "gelu")),
    "rope's base": (plain, config("rope_parameters.rope_theta", 500.0)),
    "window that only the longest row passes": (plain, config("sliding_window", LONGEST - 8)),
    "adapter's weights": (on_an_adapter, lambda run: save_adapter(1)),
    "adapter's alpha": (on_an_adapter, lambda run: edit("adapter/adapter_config.json", "lora_alpha", 9)),
    "vocabulary": (plain, swap_two_tokens),
    "new hook": (live, lambda run: steer(run, 0.01)),
    "stronger hook": (steered, steer_harder),
    "module swapped": (live, lambda run: setattr(mlp(run), "act_fn", torch.nn.ReLU())),
    "padding token in one row": (plain, config("pad_token_id", tiny_tokenizer().convert_tokens_to_ids("b"))),
    "backward hook": (live, lambda run: mlp(run).register_full_backward_pre_hook(lambda _, g: (2 * g[0],))),
    "seed": (plain, option(seed=1)),
    "parameters": (plain, option(params="mlp")),
}
OF_THE_ROWS = {
    "loss_fn's scale": (with_loss_fn, option(loss_fn=partial(scaled_loss, scale=1.05))),
    "loss_fn's shift": (with_loss_fn, option(loss_fn=partial(scaled_loss, scale=1.0, shift=1.0))),
    "chat template": (plain, lambda run: tiny_tokenizer(CHATML.replace("\n", " ")).save_pretrained("words")),
    "a reply": (plain, data([ROWS[0] | {"completion": "b"}, *ROWS[1:]])),
    "order": (plain, data(ROWS[::-1])),
    "fewer rows": (plain, data(ROWS[:2])),
    "length": (plain, option(max_length=40)),
    "loss on all": (plain, option(loss_on="all")),
    "precision": (plain, option(dtype="bfloat16")),
}
HARMLESS = {
    "nothing": (with_loss_fn, plain),
    "cache and a remark": (plain, lambda run: (config("use_cache", False)(run), config("notes", "again")(run))),
    "dropout": (plain, config("attention_dropout", 0.1)),
    "context": (plain, config("max_position_embeddings", 4096)),
    "watching hook": (live, lambda run: mlp(run).register_forward_hook(lambda *_: None)),
    "name to live": (plain, live),
    "places": (plain, move_everything),
    "unused column": (plain, data([row | {"id": -1} for row in ROWS])),
    "batches": (live, option(batch_size=6, plain_autograd=True)),
}
CHANGES = OF_THE_MODEL | OF_THE_ROWS | HARMLESS
STORES = [
    {"out": "s"},
    {"out": "s.npy", "proj_dim": (64, 32)},
    {"out": "s", "store_dtype": "int1", "proj_dim": 1024},
    {"out": "s.npy", "transform": "ekfac"},
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-change")
    tiny_model("mistral", sliding_window=100, pad_token_id=None).save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "words")
    return folder


def collect(run, **options):
    store = gradattr.collect(**{key: value for key, value in run.items() if key != "hooks"} | options)
    return np.asarray(store), store.facts().loss


def same(got, wanted, run):
    """Rounding may flip a few signs, and a fit magnifies it."""
    loose = "transform" in run or "store_dtype" in run
    if got[0].shape != wanted[0].shape or not np.allclose(got[1], wanted[1], rtol=1e-4):
        return False
    errors = np.linalg.norm(got[0] - wanted[0], axis=1) / np.linalg.norm(wanted[0], axis=1).clip(1e-9)
    return errors.max() < (0.1 if loose else 1e-3)


@pytest.mark.parametrize("name", CHANGES)
def test_the_second_run_is_fresh_or_refused(files, tmp_path, monkeypatch, name, seed=0):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    pick, (prepare, change) = random.Random(f"{seed} {name}"), CHANGES[name]
    run = {"model": "model", "tokenizer": "words", "data": "rows.jsonl", "proj_dim": 64, "batch_size": 1}
    run |= pick.choice(STORES if name in HARMLESS or prepare is not plain else STORES[:3])
    prepare(run)
    first, overwrite = pick.choice(["finished", "stopped", "shorter"]), name not in HARMLESS and pick.random() < 0.4
    written(Path("rows.jsonl"), jsonl(ROWS[:4] if first == "shorter" and "transform" not in run else ROWS))
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        if first == "stopped":
            interrupt_once(patch, after=16 if "transform" in run else 4)
        collect(run)
    written(Path("rows.jsonl"), jsonl(ROWS))
    if name in OF_THE_MODEL:
        collect(run, out="before", transform="none", store_dtype="float16")
    change(run)

    with monkeypatch.context() as patch:
        batches = watch_batches(patch)
        try:
            second = collect(run, overwrite=overwrite)
        except GradattrError as error:
            assert name not in HARMLESS and not overwrite and "--overwrite" in error.message, error
            second = None
    if name in HARMLESS:
        assert sum(map(len, batches)) <= 2
    if second is not None:
        assert same(second, collect(run, out="fresh"), run)
    if name in OF_THE_MODEL:
        collect(run, out="after", transform="none", store_dtype="float16")
        with pytest.raises(GradattrError, match="before"):
            gradattr.score("before", "after")
