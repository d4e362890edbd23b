"""Every option of every command is either used or refused, in each of the command's modes.

Each mode runs as it is, and then once for each declared option, with that option's value from `VALUES`. The result
must change, or the command must raise. An option that all modes refuse must change the result beside its `PARTNERS`.
So a new option fails here until it has a value and does something.

For the options in `READING_IS_ENOUGH`, it is enough that code outside `gradattr.config` reads the value. To save time,
the same holds for the options that commands share, outside the modes in `COMPARED_IN_FULL`, and for an option that an
earlier mode of the same command has used.
"""

import dataclasses
import gc
import json
import shutil
import sys
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

import gradattr
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.command import COMMAND_OPTIONS
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.declare import declared_options, keys, validate_options
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.config.score import AskOptions, SessionOptions
from gradattr.config.train import OptimizerOptions
from tests.tiny import save_tiny, tiny_tokenizer

OPTIONS = COMMAND_OPTIONS | {"session": SessionOptions, "session.score": AskOptions}
MISSING = "./missing"  # for options that say where something is now: using the value fails, with an error that names it

# A value for each option that is neither its default nor that of a mode. `target_x` takes the value of `x`, and a
# key such as "select.out" holds for one command.
VALUES: dict[str, Any] = {
    # Models
    "model": "other-model", "revision": "v2", "adapter": "run/checkpoint-1", "tokenizer": "other-tokenizer",
    "dtype": "bfloat16", "quantize": "nf4", "device": "cpu", "attention": "eager", "rope_scaling": 2,
    "activation_checkpointing": True, "trust_remote_code": True,
    "lora_rank": 2, "lora_alpha": 4, "lora_targets": "o_proj",
    # Rows and tokens
    "data": "other.jsonl", "target": "other.jsonl", "limit": 2, "split": "test", "subset": "small",
    "data_revision": "v2", "messages_column": "c", "prompt_column": "q", "response_column": "a",
    "prompt_template": "{q}?", "response_template": "{a}!", "pair_columns": ["a,b", "c,d"], "text_column": "b",
    "span_column": "s", "weight_column": "w", "text_rows": "paragraph", "chunk_length": 4, "keep_bad_rows": True,
    "file_options": {"*.jsonl": {"prompt_column": "q", "response_column": "a"}},
    "chat_format": "alpaca", "loss_on": "all", "max_length": 30, "max_response_length": 2,
    # Gradients
    "params": ["lora", "q_proj"], "projector": "rademacher", "proj_dim": 128, "seed": 3, "transform": "sign",
    "ekfac_rows": 2, "ekfac_damping": 9, "kfac_rows": 2, "kfac_damping": 9, "features": "hidden-mean",
    "store_dtype": ["float32", "float16"], "objective": "margin", "beta": 2, "reference": "other-model",
    "direction": "direction.npy", "direction_layer": 0, "bytes_per_row": 16,
    "loss_fn": lambda model, batch: model(input_ids=batch["input_ids"]).logits.mean(),
    "like": "train", "checkpoints": "run", "follow": ["run", MISSING], "optimizer_state": "run/checkpoint-1",
    "batch_tokens": 77, "batch_size": 3, "block_size": 64, "shard_rows": 2, "plain_autograd": True,
    "parallel": "ddp", "part": "1/2", "dry_run": True,
    # Outputs
    "config": "half.yaml", "out": "other.npy", "overwrite": True, "target_out": "another.npy",
    "select.out": "chosen.jsonl", "report.out": "another.html", "explain.out": "another.html",
    "name": "other", "verify": True,
    # Scores
    "token_scores": "tokens.parquet", "unroll": "run",
    "metric": "dot", "damping": 9, "checkpoint_weights": "1,5", "aggregate": "max", "group_by": "g", "weights": "-1",
    "exact": True, "top_k": 1, "exact_rows": 1, "target_memory": 0.001, "target_data": MISSING,
    "score.data": MISSING, "select.data": MISSING, "audit.data": MISSING, "report.data": MISSING,
    "explain.data": MISSING, "session.data": MISSING, "trace.data": MISSING,
    "fraction": 0.75, "count": 3, "tokens": 150, "ranks": "2-3", "threshold": -1, "drop": True, "bottom": True,
    "random": True, "dedupe": 0.5, "quota": True, "mix_by": "g", "neighbours": 1, "sample": 4,
    "by": "g", "target_by": "w", "explain.by": "read", "row": 1, "prompt": "Hi", "reply": "No",
    # Training
    "fp8": True, "from_scratch": True, "modules_to_save": "norm", "holdout": 2, "epochs": 2, "steps": 1,
    "micro_batch_size": 1, "lora_dropout": 0.5, "residual_dropout": 0.5, "dropout_by_depth": True, "compile": True,
    "deepspeed": MISSING, "optimizer": "adamw-8bit", "lr": 0.03,
    "lora_lr": 0.03, "betas": "0.5,0.5", "eps": 0.1, "weight_decay": 0.5,
    "max_grad_norm": 1e-6, "schedule": "constant", "restarts": 1, "warmup": 1, "save_every": 2, "keep": 1,
    "snapshots": [0, 1], "log_every": 2, "wandb": "project", "train.objective": "dpo", "evaluate.objective": "dpo",
    # Replies and judges
    "prompts": "other.jsonl", "samples": 3, "max_new_tokens": 2, "temperature": 0.2, "judge_pattern": "[a-f]",
    "judge_model": MISSING, "judge_question": "Rude?", "judge_label": "rude", "answer_column": "a",
    "judge": lambda prompt, reply: len(prompt) % 2, "judged": "other-judged.jsonl", "base": "other-model", "explain": 1,
    # Evaluation
    "scores": "dot.npy", "report_on": "1-2", "runs": 3, "other": "other.jsonl", "drop_fraction": 0.25,
    "zero_weight": True, "repeats": 2, "store": "signs", "row_tokens": 8, "fixed": "other-model",
}  # fmt: skip

READING_IS_ENOUGH = {
    # These must not change the result.
    *("batch_tokens", "collect.batch_size", "micro_batch_size", "block_size", "shard_rows", "plain_autograd"),
    *("parallel", "device", "activation_checkpointing", "attention", "compile", "target_memory", "log_every"),
    *("doctor.row_tokens", "doctor.params", "doctor.proj_dim"),  # doctor's result is a timing
    *("explain.proj_dim",),  # both sizes find the same leading rows
    *("verify", "overwrite", "trust_remote_code", "keep_bad_rows"),
    # These need a real model, the hub, a service or an optional library.
    *("judge_question", "revision", "split", "subset", "data_revision", "quantize", "optimizer", "wandb"),
}
SHARED = set(keys(ModelOptions, LoraOptions, RowOptions, TokenOptions, OptimizerOptions))
SHARED_BY_TARGETS = set(keys(RowOptions, TokenOptions, prefix="target_"))
# The shared options whose effect on the result is compared. Prompts are read in another way than targets.
COMPARED_IN_FULL = {
    "collect gradients": SHARED | SHARED_BY_TARGETS,
    "score bm25": SHARED | SHARED_BY_TARGETS,
    "train full": SHARED,
    "trace prompts": SHARED_BY_TARGETS,
    "evaluate removal": SHARED_BY_TARGETS,
}
# No call here can use these: they need a classifier, several ranks, or targets that are preference pairs.
ALWAYS_REFUSED = {"judge_label", "deepspeed", "trace.target_beta", "explain.target_beta", "session.target_beta"}

DPO = {"objective": "dpo", "model": "model", "transform": "none", "adapter": "run/checkpoint-2", "pair_columns": "a,b"}
DIRECTION = {"objective": "direction", "model": "model", "transform": "none", "direction": "direction.npy"}
# What an option needs beside it, where "arguments" replaces those of the mode, and None removes an option. For
# `target_x`, the partners that concern the rows or the objective get that prefix too.
PARTNERS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["lora_rank", "lora_alpha", "lora_targets", "lora_lr", "seed"], {"params": "lora"}),
    **dict.fromkeys(["ekfac_rows", "ekfac_damping"], {"transform": "ekfac"}),
    **dict.fromkeys(["kfac_rows", "kfac_damping"], {"transform": "kfac"}),
    # beta only scales a pair's gradient, which a cosine would not show.
    "beta": DPO | {"adapter": None, "params": "lora", "reference": "other-model", "metric": "dot"},
    "text_rows": {"data": "lines.txt"},
    "target_text_rows": {"target": "lines.txt", "prompts": "lines.txt"},
    "reference": {"objective": "drift", "reference": "run/checkpoint-2", "model": "model", "transform": "none"},
    "trace.objective": {"model": "model", "transform": "none"},
    "report.target_by": {"by": "g"},
    **dict.fromkeys(["direction", "direction_layer"], DIRECTION),
    **dict.fromkeys(["fraction", "tokens", "ranks", "threshold"], {"count": None}),
    **dict.fromkeys(["judge_model", "judge", "answer_column"], {"judge_pattern": None}),
    "judge_question": {"judge_pattern": None, "judge_model": "other-model"},
    "block_size": {"projector": "rademacher"},
    "optimizer_state": {"transform": "adam", "adapter": "run/checkpoint-2"},
    "chunk_length": {"text_column": "b"},
    "dropout_by_depth": {"residual_dropout": 0.5, "model": "other-model"},
    "objective": {"params": "lora", "pair_columns": "a,b"},
    "weights": {"aggregate": "mean"},
    "token_scores": {"aggregate": "mean"},
    "group_by": {"aggregate": "group-max", "group_by": "prompt"},
    "damping": {"metric": "influence"},
    "checkpoint_weights": {"arguments": ("series", "target-series")},
    "audit.checkpoint_weights": {"arguments": ("series",)},
    "overwrite": {"out": "another.npy"},
    "explain.overwrite": {"out": "another.html"},
    "select.target_data": {"arguments": ("cosine.npy",), "quota": True, "group_by": "g"},
    **dict.fromkeys(["prompt", "reply"], {"arguments": ("train",), "prompt": "Hello", "reply": "Yes"}),
}
for command in ("explain", "session"):
    for name, store in {
        "reference": "pairs",
        "direction": "directed",
        "optimizer_state": "adam",
        "follow": "followed",
    }.items():
        VALUES[f"{command}.{name}"] = MISSING
        PARTNERS[f"{command}.{name}"] = {"arguments": (store, "target.jsonl")[: 1 + (command == "explain")]}
RESULT_FILES = ("*.npy", "*model.safetensors", "*.html", "*.csv", "replies.jsonl")


class Mode(NamedTuple):
    command: str
    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


ROWS = {"model": "model", "data": "train.jsonl"}
COLLECT = ROWS | {"out": "new-train.npy"}
BOTH = COLLECT | {"target": "target.jsonl", "target_out": "new-target.npy"}
LIKE = {"like": "train", "data": "target.jsonl", "out": "new-target.npy"}
STORES, FILES = ("train", "target"), ("train.jsonl", "target.jsonl")
TRAIN = ROWS | {"out": "new-run", "batch_size": 4, "lr": 0.01}
RETRAIN = TRAIN | {"target": "target.jsonl", "runs": 2}
REPLIES = {"prompts": "target.jsonl", "judge_pattern": "[a-z]", "samples": 2, "max_new_tokens": 4}
REPLAY = {
    "follow": "run",
    "data": "train.jsonl",
    "target": "target.jsonl",
    "scores": "mean.npy",
    "count": 2,
    "out": "new",
}
TRACE = {"model": "run/checkpoint-2", "data": "train.jsonl", "out": "new-work", "explain": 0, "proj_dim": 256}

MODES = [
    Mode("collect", "gradients", (), BOTH),
    Mode("collect", "hidden", (), COLLECT | {"features": "hidden"}),
    Mode("collect", "unprojected", (), COLLECT | {"projector": "none"}),
    Mode("collect", "like", (), LIKE),
    Mode("collect", "follow", (), {"follow": "run", "data": "train.jsonl", "out": "new-train.npy"}),
    Mode("collect", "checkpoints", (), {"checkpoints": "run", "data": "train.jsonl", "out": "new-train.npy"}),
    Mode("score", "cosine", STORES, {}),
    Mode("score", "influence", STORES, {"metric": "influence"}),
    Mode("score", "self-influence", ("train",), {"metric": "self-influence"}),
    Mode("score", "loss", ("train",), {"metric": "loss"}),
    Mode("score", "bm25", FILES, {"metric": "bm25"}),
    Mode("score", "exact-stores", STORES, {"exact": True, "top_k": 2}),
    Mode("score", "exact-files", FILES, {"exact": True, "model": "model"}),
    Mode("score", "unroll", FILES, {"unroll": "run"}),
    Mode("select", "best", ("mean.npy",), {"count": 4}),
    Mode("select", "random", ("mean.npy",), {"count": 4, "random": True}),
    Mode("select", "quota", ("cosine.npy",), {"count": 4, "quota": True}),
    Mode("select", "drop", ("mean.npy",), {"count": 4, "drop": True, "out": "new-kept.jsonl"}),
    Mode("audit", "store", ("train",), {"out": "findings.csv"}),
    Mode("report", "stores", STORES, {"out": "new-report.html"}),
    Mode("report", "scores", ("mean.npy",), {"out": "new-report.html"}),
    Mode("export", "store", ("train",), {"out": "new-train.npy"}),
    Mode("info", "store", ("train",), {}),
    Mode("explain", "stores", STORES, {}),
    Mode("explain", "file", ("train", "target.jsonl"), {"row": 0}),
    Mode("session", "store", ("train",), {}),
    Mode("session.score", "store", ("train",), {}),
    Mode("train", "full", (), TRAIN | {"save_every": 1}),
    Mode("train", "lora", (), TRAIN | {"save_every": 1, "params": "lora"}),
    Mode("evaluate", "lds", ("lds",), RETRAIN | {"runs": 4, "repeats": 0}),
    Mode("evaluate", "selection", ("selection",), RETRAIN | {"count": 6}),
    Mode("evaluate", "removal", ("removal",), TRAIN | REPLIES | {"runs": 2, "count": 2, "scores": "mean.npy"}),
    Mode("evaluate", "replay", ("removal",), REPLAY),
    Mode(
        "evaluate", "compare", ("compare",), {"model": "model", "fixed": "run/checkpoint-2", "target": "target.jsonl"}
    ),
    Mode("evaluate", "projection", ("projection",), {"store": "train", "sample": 5}),
    Mode("trace", "prompts", (), TRACE | REPLIES),
    Mode("trace", "judged", (), TRACE | {"judged": "judged.jsonl"}),
    Mode("doctor", "model", (), {"model": "model", "row_tokens": 4, "batch_tokens": 8}),
    Mode("run", "recipe", ("recipe.yaml",), ROWS | {"target": "target.jsonl", "out": "new-work"}),
]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def example_rows(count, seed):
    """Each has a prompt and a reply, and a column for every option that names one."""
    random = np.random.default_rng(seed)

    def words(count):
        return " ".join(random.choice(["red", "fox", "ran", "far", "up", "hill", "an", "owl"], count))

    rows = []
    for index in range(count):
        reply = words(3) + "!"
        chat = [{"role": "user", "content": words(2)}, {"role": "assistant", "content": words(2)}]
        row = {"prompt": words(2), "completion": reply, "q": words(2), "a": words(3), "b": words(4), "c": chat}
        rows.append(
            row
            | {
                "d": [chat[0], {"role": "assistant", "content": "no"}],
                "s": "!",
                "w": (-1) ** index * (index + 2),
                "g": f"group {index % 2}",
            }
        )
    return rows


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("options"))
        save_tiny("model", num_hidden_layers=1)
        save_tiny("other-model", seed=1)
        tiny_tokenizer("{% for m in messages %}{{ m['content'] + '<|im_end|>' }}{% endfor %}").save_pretrained(
            "other-tokenizer"
        )
        for seed, (name, count) in enumerate({"train": 8, "target": 3, "other": 8}.items()):
            rows = example_rows(count, seed)
            if name == "train":  # a near-copy, for --dedupe
                rows[:2] = [
                    rows[index] | {"completion": f"the quick brown fox jumps over {end}!"}
                    for index, end in enumerate(["it", "a dog"])
                ]
            write_rows(f"{name}.jsonl", rows)
        for name in ("judged", "other-judged"):
            write_rows(f"{name}.jsonl", [{"prompt": "Hi", "reply": name * n, "flagged": n == 1} for n in (1, 2)])
        Path("lines.txt").write_text("one\ntwo\n\nthree\n")
        np.save("direction.npy", np.arange(32, dtype=np.float32))
        Path("half.yaml").write_text("dtype: bfloat16")
        Path("recipe.yaml").write_text("train: {params: lora, lr: 0.01}\nscore: {aggregate: mean}\nselect: {count: 2}")
        gradattr.train(**ROWS, out="run", params="lora", batch_size=4, lr=0.01, save_every=1)
        gradattr.collect(**ROWS, target="target.jsonl", out="train", target_out="target", proj_dim=(256, 128))
        gradattr.collect(**ROWS, out="signs", transform="sign", proj_dim=128)
        gradattr.collect(**ROWS | DPO, reference="other-model", out="pairs", proj_dim=128)
        gradattr.collect(**ROWS | DIRECTION, out="directed", proj_dim=128)
        gradattr.collect(**ROWS, adapter="run/checkpoint-2", transform="adam", out="adam", proj_dim=128)
        gradattr.collect(follow="run", data="train.jsonl", out="followed", proj_dim=128)
        series = {"checkpoints": "run", "data": "train.jsonl", "target": "target.jsonl", "proj_dim": 128}
        gradattr.collect(**series, out="series", target_out="target-series")
        gradattr.score(*STORES, out="cosine.npy")
        gradattr.score(*STORES, out="dot.npy", metric="dot")
        gradattr.score(*STORES, out="mean.npy", aggregate="mean")
    gc.freeze()  # as in conftest.py, now that everything is imported
    return folder


def outcome(mode, options):
    """What a command gives and writes. The files that it wrote are then removed."""
    before = set(Path().iterdir())
    try:
        if mode.command.startswith("session"):
            for_session, for_score = (options, {}) if mode.command == "session" else ({}, options)
            with gradattr.session(*mode.arguments, **for_session) as live:
                return str(live.score("target.jsonl", **for_score)), live.explain(0, "target.jsonl").score
        result = getattr(gradattr, mode.command)(*mode.arguments, **options)
        written = sorted(set(Path().iterdir()) - before)
        files = [file for path in written for file in sorted([path, *path.rglob("*")]) if file.is_file()]
        # Records, and the commands that train and trace suggest, would repeat an option that had no other effect.
        results = {file: file.read_bytes() for file in files if any(map(file.match, RESULT_FILES))}
        # An unrolled trace does not score with its store, but keeps it for sessions.
        results["store bytes"] = sum(file.stat().st_size for file in files if file.match("store/*/shard-*"))
        return written, len(files), results, "" if mode.command in ("collect", "train", "trace") else str(result)
    finally:
        for path in set(Path().iterdir()) - before:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


class WasRead(BaseException):
    """Ends a command as soon as it has read the watched value."""


@contextmanager
def stopping_at_read(name, value):
    """Copying, comparing and checking options inside `gradattr.config` or `dataclasses` do not count as reading."""

    def watched(options, attribute):
        actual = object.__getattribute__(options, attribute)
        if attribute == name and actual == value:
            reader = sys._getframe(1).f_globals["__name__"]
            if reader.startswith("gradattr.") and not reader.startswith("gradattr.config"):
                raise WasRead
        return actual

    with pytest.MonkeyPatch.context() as patch:
        for kind in {inner for outer in OPTIONS.values() for inner in classes_in(outer)}:
            patch.setattr(kind, "__getattribute__", watched)
        yield


def classes_in(kind):
    yield kind
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from classes_in(field.type)


def look_up(table, command, key):
    """The most specific entry for an option, or None."""
    names = (f"{command}.{key}", key, key.removeprefix("target_"))
    return next((table[name] for name in names if name in table), None)


def try_option(mode, option, unchanged, already_used=False):
    """Returns "used", "refused" or "ignored"."""
    values = look_up(VALUES, mode.command, option.key)
    assert values is not None, f"add a value for {option.key} to VALUES"
    is_shared = option.key in (SHARED | SHARED_BY_TARGETS) - COMPARED_IN_FULL.get(f"{mode.command} {mode.name}", set())
    is_listed = look_up(dict.fromkeys(READING_IS_ENOUGH, True), mode.command, option.key)
    is_compared = option.key in COMPARED_IN_FULL.get(f"{mode.command} {mode.name}", set())
    reading_is_enough = is_shared or is_listed or (already_used and not is_compared)
    for value in values if isinstance(values, list) else [values]:
        options = mode.options | {option.key: value}
        if options == mode.options:
            return "used"
        try:
            parsed = validate_options(OPTIONS[mode.command], {option.key: value})[option.key]
            with (
                stopping_at_read(option.key.removeprefix(option.prefix), parsed) if reading_is_enough else nullcontext()
            ):
                if outcome(mode, options) != unchanged:
                    return "used"
        except WasRead:
            return "used"
        except gradattr.GradattrError as error:
            return "used" if value is MISSING and "missing" in error.message else "refused"
    return "ignored"


def try_with_partners(modes, option):
    """In the first mode that takes the partners and does not refuse the option."""
    partners = dict(look_up(PARTNERS, modes[0].command, option.key) or {})
    arguments, offered = partners.pop("arguments", None), keys(OPTIONS[modes[0].command])
    prefixed = keys(RowOptions, ObjectiveOptions)
    partners = {option.prefix + key if key in prefixed else key: value for key, value in partners.items()}
    partners = {key: value for key, value in partners.items() if key in offered}
    for mode in modes if partners or arguments else ():
        mode = mode._replace(arguments=arguments or mode.arguments, options=mode.options | partners)
        unchanged = None  # the partners alone may be incomplete, such as --count removed for --fraction
        with suppress(gradattr.GradattrError):
            unchanged = outcome(mode, mode.options)
        if (result := try_option(mode, option, unchanged)) != "refused":
            return result
    return "refused"


@pytest.mark.parametrize("command", OPTIONS)
def test_every_option_is_used_or_refused(workspace, monkeypatch, command):
    monkeypatch.chdir(workspace)
    # doctor's checks of the machine take seconds, and no option but the device.
    monkeypatch.setattr("gradattr.workflows.doctor.checks.run_checks", lambda device: [])
    options, modes = list(declared_options(OPTIONS[command])), [mode for mode in MODES if mode.command == command]
    results_by_mode = {}
    for mode in modes:
        unchanged = outcome(mode, mode.options)
        assert outcome(mode, mode.options) == unchanged, "a result must repeat for a change to mean anything"
        used = {key for results in results_by_mode.values() for key, result in results.items() if result == "used"}
        results_by_mode[mode.name] = {
            option.key: try_option(mode, option, unchanged, option.key in used) for option in options
        }
    unused = [
        option for option in options if all(results[option.key] != "used" for results in results_by_mode.values())
    ]
    unused = [option for option in unused if not ALWAYS_REFUSED & {option.key, f"{command}.{option.key}"}]
    results_by_mode["partners"] = {option.key: try_with_partners(modes, option) for option in unused}

    ignored = [(mode, key) for mode, results in results_by_mode.items() for key in results if results[key] == "ignored"]
    assert not ignored, "accepted without effect: wire these up, or add a rule to gradattr/config/rules.py"
    never_used = [key for key, result in results_by_mode["partners"].items() if result != "used"]
    assert not never_used, "always refused: give these PARTNERS or other VALUES, or do not offer them"
