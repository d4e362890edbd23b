"""The command line: fire over the verbs, after checking what fire would let through."""

import inspect
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import fire

import gradattr
from gradattr.console import alarm
from gradattr.errors import GradattrError, did_you_mean
from gradattr.options.declare import checked, declared, flag
from gradattr.options.verb import VERB_OPTIONS, flag_help


class Verb(NamedTuple):
    summary: str
    arguments: tuple[str, ...] = ()  # a last name that ends in "..." is any number, which the verb checks
    prints_result: bool = False


VERBS = {
    "collect": Verb("Project each row's gradient into a store."),
    "score": Verb("Rank training rows against targets.", ("TRAIN", "TARGET..."), prints_result=True),
    "select": Verb("Write the best rows of the data, by their scores.", ("SCORES",), prints_result=True),
    "audit": Verb("Find wrong labels and near-copies in a store.", ("STORE",), prints_result=True),
    "report": Verb("Write one HTML file for reading the scores.", ("TRAIN", "TARGET...")),
    "trace": Verb("Find the training rows behind a behaviour, from prompts and a judge.", prints_result=True),
    "explain": Verb("Split a row's score over its tokens and layers.", ("TRAIN", "TARGET..."), prints_result=True),
    "info": Verb("Describe a store, and check it.", ("STORE",), prints_result=True),
    "export": Verb("Write a store as one float32 .npy file.", ("STORE",)),
    "train": Verb("Fine-tune a model, keeping the optimizer state that collect can use."),
    "run": Verb("Warm up, collect, score and select, as a recipe says.", ("RECIPE",), prints_result=True),
    "evaluate": Verb("Measure scores against retraining, or a projection's error.", ("MEASURE",), prints_result=True),
    "doctor": Verb("Check this machine's fast paths against autograd, and time a model."),
}


def main(argv: Sequence[str] | None = None) -> None:
    # A scheduler's SIGTERM is taken like Ctrl-C, so that finished work is committed on the way out.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (GradattrError, OSError) as error:
        alarm(f"gradattr: error: {error.message if isinstance(error, GradattrError) else error}")
        sys.exit(2)
    except KeyboardInterrupt:
        alarm("gradattr: interrupted.")
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help", "help"):
        listing = "\n".join(f"  {name:9}{verb.summary}" for name, verb in VERBS.items())
        print(f"usage: gradattr VERB [options]\n\n{gradattr.__doc__}\n\n{listing}\n\nFor more: gradattr VERB --help")
        return
    if words[0] == "--version":
        print(f"gradattr {gradattr.__version__}")
        return
    name, *words = words
    if name not in VERBS:
        raise GradattrError(f"Unknown verb {name}.{did_you_mean(name, VERBS)} The verbs are {', '.join(VERBS)}.")
    verb = VERBS[name]
    kind = VERB_OPTIONS[name]
    usage = " ".join(["gradattr", name, *verb.arguments, "[options]"])
    if "-h" in words or "--help" in words:
        print(f"usage: {usage}\n\n{inspect.getdoc(kind)}\n{flag_help(kind)}")
        return

    arguments, flags = _split(words, kind)
    checked(kind, flags)
    needed = [argument for argument in verb.arguments if not argument.endswith("...")]
    if len(arguments) < len(needed):
        raise GradattrError(f"{needed[len(arguments)]} is missing. Usage: {usage}")
    if len(arguments) > len(needed) == len(verb.arguments):
        hint = " Join a flag's several values with commas, and put a pattern in quotes." if flags else ""
        raise GradattrError(f"Unexpected argument {arguments[len(verb.arguments)]!r}.{hint} Usage: {usage}")

    def call(*arguments: Any, **flags: Any) -> None:
        result = getattr(gradattr, name)(*arguments, **flags)
        if verb.prints_result and os.environ.get("RANK", "0") == "0":
            print(result)

    # fire reads values as Python literals, so quoting is what keeps `007` and `1e3` text.
    fire.Fire(call, [*map(repr, arguments), *(f"--{key}={value!r}" for key, value in flags.items())], name=name)


def _split(words: list[str], kind: type) -> tuple[list[str], dict[str, str]]:
    """Arguments and flags. Unlike in fire, a switch never swallows the next word, and a value is never assumed."""
    known = {item.key: item for item in declared(kind) if not item.python_only}
    arguments: list[str] = []
    flags: dict[str, str] = {}
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            arguments.append(word)
            continue
        typed, equals, value = word.partition("=")
        key = typed.removeprefix("--").replace("-", "_")
        if key not in known:
            raise GradattrError(f"Unknown option {typed}.{did_you_mean(typed, map(flag, known))}")
        if key in flags:
            raise GradattrError(f"{flag(key)} is given twice.")
        if not equals and known[key].kind is bool:
            value = words.pop(0) if words and words[0].lower() in ("true", "false") else "true"
        elif not equals:
            if not words or words[0].startswith("--"):
                raise GradattrError(f"{flag(key)} needs a value.")
            value = words.pop(0)
        flags[key] = value
    return arguments, flags
