"""The calls whose results from release 0.1.0 are in files/expected.json. They run inside a copy of files/."""

import contextlib
import dataclasses
import io
import re
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open

import gradattr
import projectors
from gradattr.cli import main

SETS = {"model": "model", "data": "train.jsonl"}
ADAPTER = {"adapter": "lora-run/checkpoint-6"}
ONE_MATRIX = r"layers\.1\.self_attn\.o_proj"

STORES = {
    "plain.npy": {"proj_dim": (32, 16)},
    "plain": {"proj_dim": (32, 16), "shard_rows": 3},
    "float32": {"store_dtype": "float32", "seed": 7},
    "int8": {"store_dtype": "int8"},
    "int4": {"store_dtype": "int4", "proj_dim": 33},
    "int1": {"store_dtype": "int1", "proj_dim": 35},
    "int4.npy": {"store_dtype": "int4"},
    "rademacher": {"projector": "rademacher", "seed": 3},
    "whole": {"projector": "none", "proj_dim": None, "params": r"model\.norm"},
    "sign": {"transform": "sign", "params": ONE_MATRIX},
    "adam": {"transform": "adam", "model": "full-run/checkpoint-6"},
    "less": {"transform": "less"} | ADAPTER,
    "rms.npy": {"transform": "rms"} | ADAPTER,
    "ekfac": {"transform": "ekfac", "params": ONE_MATRIX, "ekfac_rows": 6, "store_dtype": "float32", "batch_size": 1},
    "ekfac-full.npy": {"transform": "ekfac"},
    "hidden": {"features": "hidden", "proj_dim": None},
    "hidden-mean": {"features": "hidden-mean", "proj_dim": None},
    "saved-lora": ADAPTER,
    "fresh-lora": {"params": "lora", "lora_rank": 2, "seed": 5},
    "series": {"checkpoints": "lora-run", "transform": "rms"},
    "series.npy": {"checkpoints": "lora-run"},
}
# Each names the finished store that it becomes, and how many rows were stored before the run stopped.
UNFINISHED = {
    "stopped": ("plain", 3),
    "stopped.npy": ("plain.npy", 3),
    "stopped-ekfac": ("ekfac", 3),
    "stopped-series": ("series", 11),
}

TRAINING = SETS | {"steps": 6, "batch_size": 3, "lr": 0.01, "eps": 1e-4, "save_every": 3, "seed": 1}
RUNS = {
    "lora-run": TRAINING | {"params": "lora", "lora_rank": 2, "warmup": 2, "restarts": 1, "lora_dropout": 0.1},
    "full-run": TRAINING | {"schedule": "linear", "warmup": 0.3, "weight_decay": 0.1, "holdout": 2},
}

RETRAINING = SETS | {"target": "target.jsonl", "params": "lora", "lora_rank": 2, "batch_size": 2, "lr": 0.01}
RETRAINING |= {"eps": 1e-4, "scores": "scores/cosine.npy", "fraction": 0.5}
EVALUATIONS = {"lds": RETRAINING | {"runs": 5}, "selection": RETRAINING | {"runs": 2}}

PAIR = ("stores/plain.npy", "targets/plain.npy")
GROUPS = {"group_by": "topic", "target_data": "target.jsonl"}
SCORES = {
    "cosine": (PAIR, {}),
    "dot": (PAIR, {"metric": "dot", "proj_dim": 16}),
    "influence": (PAIR, {"metric": "influence"}),
    "damped": (("stores/plain", "targets/plain"), {"metric": "influence", "damping": 0.5}),
    "self-influence": (PAIR[:1], {"metric": "self-influence"}),
    "mean": (PAIR, {"aggregate": "mean"}),
    "max": (PAIR, {"aggregate": "max"}),
    "group-max": (PAIR, {"aggregate": "group-max"} | GROUPS),
    "weighted": ((*PAIR, "stores/plain"), {"aggregate": "mean", "weights": (1, -0.5)}),
    "checkpoint-weights": (("stores/series", "targets/series"), {"checkpoint_weights": (1, 3)}),
    "exact-ends": (PAIR, {"exact": True, "top_k": 2, "target_data": "target.jsonl"} | SETS),
    "exact-files": (("train.jsonl", "target.jsonl"), {"exact": True, "model": "model"}),
}
SELECTIONS = {
    "best": ("mean", {"count": 3}),
    "worst": ("max", {"fraction": 0.5, "bottom": True}),
    "ranks": ("exact-files", {"ranks": "2-4", "quota": True}),
    "random": ("mean", {"count": 4, "random": True, "seed": 2}),
    "tokens": ("group-max", {"tokens": 200, "dedupe": 0.8}),
    "groups": ("cosine", {"count": 4, "quota": True} | GROUPS),
}

# Beside these, every file in data/ is read with no option.
READINGS = {
    "paragraphs": {"data": "data/lines.txt", "text_rows": "paragraph"},
    "one-document": {"data": "data/lines.txt", "text_rows": "file", "chunk_length": 16},
    "two-files": {"data": "data/rows.csv,data/chat.jsonl", "limit": 5},
    "template": {"data": "data/rows.csv", "prompt_template": "{id}: {prompt}", "response_column": "response"},
    "cut": {"data": "data/chat.jsonl", "max_length": 60, "max_response_length": 3},
    "bad-rows": {"data": "broken.jsonl", "keep_bad_rows": True},
    **{name: {"data": "data/chat.jsonl", "chat_format": name} for name in ("plain", "alpaca", "tulu", "llama2", "raw")},
    **{name: {"data": "data/chat.jsonl", "loss_on": name} for name in ("last", "all", "completion")},
}

FACTS = ("loss", "tokens", "labelled", "flags", "source", "line", "origin", "preview")


def as_json(value):
    """Lists, dicts, text and numbers alone."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_json(item) for item in value]
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    return float(f"{value:.7g}") if isinstance(value, float) else value


def store_options(name):
    options = SETS | {"proj_dim": 32} | STORES[name]
    return {key: value for key, value in options.items() if value is not None}


def model_options(name):
    """Return the options that say where a store's models are now."""
    return {key: value for key, value in store_options(name).items() if key in ("model", "adapter", "checkpoints")}


def collect_targets(name, out):
    return gradattr.collect(like=f"stores/{name}", data="target.jsonl", out=out, **model_options(name))


def stored_hashes(path):
    """(row, hash) of every row in every shard, by the format in docs/formats.md."""
    result = []
    for file in Path(path).glob("shards-*/shard-*.safetensors") if Path(path).is_dir() else [f"{path}.record"]:
        with safe_open(file, "np") as shard:
            result += zip(shard.get_tensor("row").tolist(), shard.get_tensor("hash").tolist(), strict=True)
    return [f"{row} {digest:016x}" for row, digest in sorted(result)]


def rows_of(store):
    header, facts = store.header, store.facts()
    members = [store.checkpoint(index) for index in range(len(header.checkpoints))]
    return {
        "vectors": [{dim: np.vstack(list(item.blocks(dim))) for dim in header.projection.dims} for item in members],
        "facts": {name: getattr(facts, name) for name in FACTS},
        "hashes": stored_hashes(store.path),
        "data": header.data["fingerprint"],
        "kind": [header.features, header.transform, header.number_format, header.tokenizer["fingerprint"]],
        "projection": dataclasses.asdict(header.projection),
        "models": [[item.weights, item.adapter, item.learning_rate] for item in header.checkpoints],
    }


def reading(options, model, tokenizer):
    store = gradattr.collect(model, tokenizer=tokenizer, features="hidden", out="read.npy", overwrite=True, **options)
    facts = store.facts()
    result = {name: getattr(facts, name) for name in FACTS if name != "loss"}
    return result | {"hashes": stored_hashes(store.path), "fingerprint": store.header.data["fingerprint"]}


def scores_of(scores):
    result = {"shape": scores.shape, "ends": [[item.row for item in end] for end in scores.ends()]}
    result |= {"top": [item.score for item in scores.top()], "texts": [item.text for item in scores.top()]}
    result["scores"] = np.asarray(scores)
    with contextlib.suppress(gradattr.GradattrError):  # influence has none
        result["errors"] = scores.errors()
    return result


def score(name, **more):
    sides, options = SCORES[name]
    return gradattr.score(*sides, **options, **more)


def selection(name):
    scores, options = SELECTIONS[name]
    chosen = gradattr.select(f"scores/{scores}.npy", data="train.jsonl", **options)
    return {"rows": chosen.rows, "scores": chosen.scores, "records": chosen.records}


def session_answers(name):
    with gradattr.session(f"stores/{name}", data="train.jsonl", **model_options(name)) as session:
        scores = session.score(prompt="Two and two?", reply="Four.")
        why = session.explain(2, prompt="Two and two?", reply="Four.")
    result = {"scores": scores_of(scores), "totals": [why.score, why.token_score, why.unplaced]}
    return result | {name: getattr(why, name).reset_index().to_dict("list") for name in ("tokens", "layers", "modules")}


def projection_accuracy():
    result = gradattr.evaluate("projection", store="stores/plain", sample=6, **SETS)
    return {name: getattr(result, name) for name in ("estimates", "largest", "correlations", "spread")}


def projected(name):
    shapes = {"matrix": (40, 24), "table": (300, 8), "vector": (7,)}
    projector = getattr(projectors, name)(shapes, dim=48, seed=11)
    buffer = projector.zeros(2, "cpu")

    def wave(*shape):
        return torch.from_numpy(np.sin(np.arange(np.prod(shape)) ** 2.0).astype(np.float32)).reshape(shape)

    projector.add_factors(buffer, "matrix", wave(2, 3, 40), wave(2, 3, 24))
    projector.add_lookup(buffer, "table", torch.tensor([[0, 299, 0], [5, 6, 7]]), wave(2, 3, 8))
    projector.add_dense(buffer, "vector", wave(2, 7))
    return projector.finish(buffer)


def flags(command):
    """Each flag in a command's help, with its choices."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([command, "--help-all"])
    listed = "\n".join(line for line in output.getvalue().splitlines() if re.match(r" {2}--", line))
    choices = {name: item.split("|") for name, item in re.findall(r"(--[\w-]+) (\S+\|\S+)", listed)}
    return {name: choices.get(name, []) for name in re.findall(r"--[\w-]+", listed)}
