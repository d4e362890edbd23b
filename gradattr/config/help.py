"""The text of `gradattr COMMAND --help` and `--help-all`, which docs/options.md is also written from."""

import inspect
import shutil
import textwrap
import typing
from itertools import groupby
from typing import NamedTuple

from gradattr.config.declare import Declared, declared_options, flag


class Command(NamedTuple):
    """How a command appears on the command line."""

    summary: str
    examples: tuple[str, ...]
    common: str = ""  # the options that --help shows, in order; if empty, all of them
    arguments: tuple[str, ...] = ()  # if the last one ends in "...", any number of it may follow
    prints_result: bool = False


COMMANDS = {
    "collect": Command(
        "Project each row's gradient into a store.",
        (
            "gradattr collect --model MODEL --data train.jsonl --target target.jsonl",
            "gradattr collect --like train.npy --data more-targets.jsonl --out more.npy",
        ),
        "model adapter data target out target_out like follow params transform proj_dim store_dtype limit "
        "max_length dtype dry_run overwrite",
    ),
    "score": Command(
        "Rank training rows against targets.",
        (
            "gradattr score train.npy target.npy",
            "gradattr score train.npy bad.npy good.npy --aggregate mean --weights 1,-1 --out scores.npy",
            "gradattr score train.jsonl target.jsonl --exact --model MODEL",
            "gradattr score train.jsonl target.jsonl --unroll RUN --aggregate mean --token-scores tokens.parquet",
        ),
        "metric aggregate weights group_by top_k out overwrite exact model adapter unroll token_scores",
        ("TRAIN", "TARGET..."),
        prints_result=True,
    ),
    "select": Command(
        "Write the best rows of the data, by their scores.",
        (
            "gradattr select scores.npy --fraction 0.05 --out chosen.jsonl",
            "gradattr select scores.npy --count 20 --drop --out clean.jsonl",
        ),
        "out fraction count tokens threshold drop bottom random dedupe quota data overwrite",
        ("SCORES",),
        prints_result=True,
    ),
    "audit": Command(
        "Find wrong labels and near-copies in a store.",
        ("gradattr audit train.npy --out findings.csv",),
        arguments=("STORE",),
        prints_result=True,
    ),
    "report": Command(
        "Write one HTML file for reading the scores.",
        ("gradattr report train.npy target.npy --by source --out report.html",),
        arguments=("TRAIN", "TARGET..."),
    ),
    "trace": Command(
        "Find the training rows behind a behaviour, from prompts and a judge.",
        ("gradattr trace --model TUNED --data train.jsonl --prompts prompts.txt --judge-pattern sorry --out work",),
        "model adapter data prompts judge_pattern judge_model judge_question answer_column judged out base samples "
        "max_new_tokens top_k dtype overwrite",
        prints_result=True,
    ),
    "explain": Command(
        "Split a row's score over its tokens and layers.",
        ("gradattr explain train.npy target.npy --row 6", "gradattr explain work"),
        "row prompt reply weights metric by out overwrite model data",
        ("TRAIN", "TARGET..."),
        prints_result=True,
    ),
    "info": Command(
        "Describe a store, and check it.",
        ("gradattr info train.npy --verify",),
        arguments=("STORE",),
        prints_result=True,
    ),
    "export": Command(
        "Write a store as one float32 .npy file.", ("gradattr export train --out train.npy",), arguments=("STORE",)
    ),
    "train": Command(
        "Fine-tune a model, keeping the optimizer state that collect can use.",
        ("gradattr train --model MODEL --data rows.jsonl --params lora --fraction 0.05 --epochs 4 --out warmup",),
        "model data out config params lora_rank fraction epochs batch_size micro_batch_size lr max_length dtype seed "
        "overwrite",
    ),
    "run": Command(
        "Warm up, collect, score and select, as a recipe says.",
        ("gradattr run run/turns --model MODEL --data pool.jsonl --target task.jsonl --out work",),
        "model adapter data target out name limit max_length chat_format dtype parallel",
        ("RECIPE",),
        prints_result=True,
    ),
    "evaluate": Command(
        "Measure scores against retraining, or a projection's error.",
        (
            "gradattr evaluate lds --model BASE --data rows.jsonl --target targets.jsonl --params lora --out truth",
            "gradattr evaluate lds --out truth --scores cosine.npy,influence.npy",
            "gradattr evaluate projection --store train.npy",
        ),
        "model data target scores out follow runs count fraction prompts judge_pattern answer_column params epochs lr "
        "batch_size store",
        ("MEASURE",),
        prints_result=True,
    ),
    "doctor": Command(
        "Check this machine's fast paths against autograd, and time a model.",
        ("gradattr doctor", "gradattr doctor --model MODEL --params lora"),
        "model adapter params proj_dim row_tokens batch_tokens dtype quantize device activation_checkpointing",
    ),
}

# An option's placeholder is found by the end of its name, unless it has choices or is a number.
_PLACEHOLDERS = {
    "COLUMN": ("_column", "_columns", "by"),
    "TEMPLATE": ("_template",),
    "REGEX": ("_pattern",),
    "full|lora|REGEX": ("params",),
    "MODEL": ("model", "base", "reference", "fixed"),
    "FILE": ("data", "target", "prompts", "judged", "other", "scores", "config", "deepspeed", "direction"),
    "STORE": ("like", "store"),
    "DIR": ("adapter", "tokenizer", "checkpoints", "follow", "optimizer_state", "unroll"),
    "PATH": ("out",),
    "YAML": ("file_options",),
    "FIRST-LAST": ("ranks", "report_on"),
    "K/N": ("part",),
    "TEXT": ("prompt", "reply", "question"),
}


def placeholder(item: Declared) -> str:
    """Return the word that stands for the option's value in help, such as FILE or N. A switch has none."""
    if item.choices:
        return "|".join(item.choices)
    is_list = typing.get_origin(item.kind) is tuple
    kind = typing.get_args(item.kind)[0] if is_list else item.kind
    by_name = next((word for word, endings in _PLACEHOLDERS.items() if item.key.endswith(endings)), "NAME")
    return {bool: "", int: "N", float: "X"}.get(kind, by_name) + (",..." if is_list else "")


def usage(name: str) -> str:
    return " ".join(["gradattr", name, *COMMANDS[name].arguments, "[options]"])


def introduction(name: str, kind: type) -> str:
    """Return the start of the help: the usage line, what the command does, and examples."""
    examples = COMMANDS[name].examples
    heading = "Examples:" if len(examples) > 1 else "Example:"
    return "\n".join(
        [f"usage: {usage(name)}", "", inspect.getdoc(kind) or "", "", heading, *(f"  {e}" for e in examples)]
    )


def short_help(name: str, kind: type) -> str:
    flags = {item.key: item for item in declared_options(kind) if not item.python_only}
    common = [flags[key] for key in COMMANDS[name].common.split() or flags]
    lines = [introduction(name, kind), "", "Options:", *(line for item in common for line in _describe(item))]
    if len(common) < len(flags):
        lines += ["", f"For all {len(flags)} options: gradattr {name} --help-all"]
    return "\n".join(lines)


def full_help(name: str, kind: type) -> str:
    lines = [introduction(name, kind)]
    flags = sorted((item for item in declared_options(kind) if not item.python_only), key=lambda item: bool(item.title))
    for title, grouped in groupby(flags, key=lambda item: item.title):
        items = list(grouped)
        lines += ["", f"{title or 'Options'}:"]
        if items[0].prefix:  # each means what the option without the prefix does
            lines += _wrap(", ".join(flag(item.key) for item in items), indent=2)
        else:
            lines += [line for item in items for line in _describe(item)]
    return "\n".join(lines)


def default_text(item: Declared) -> str:
    """Return the default as it would be typed, or an empty string if there is none."""
    if item.default is None or item.default is False:
        return ""
    return ",".join(map(str, item.default)) if isinstance(item.default, tuple) else str(item.default)


def _describe(item: Declared) -> list[str]:
    default = default_text(item)
    text = f"{item.help} The default is {default}." if default else item.help
    return [f"  {flag(item.key)} {placeholder(item)}".rstrip(), *_wrap(text, indent=6)]


def _wrap(text: str, indent: int) -> list[str]:
    width, margin = max(60, min(shutil.get_terminal_size().columns, 120)), " " * indent
    return textwrap.wrap(text, width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
