"""The `gradattr` program. It splits the command line into arguments and flags, and calls a function of the API."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

import gradattr
from gradattr.config.command import COMMAND_OPTIONS
from gradattr.config.declare import declared_options, flag, validate_options
from gradattr.config.help import COMMANDS, full_help, short_help, usage
from gradattr.errors import GradattrError, did_you_mean
from gradattr.utils.console import note_on_every_rank


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. An error is printed as one message, and the exit status is then 2."""
    # A scheduler's SIGTERM is handled like Ctrl-C, so that finished work is saved before the exit.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:
        _configure_process()
    try:
        _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (GradattrError, OSError) as error:
        note_on_every_rank(f"gradattr: error: {error.message if isinstance(error, GradattrError) else error}")
        sys.exit(2)
    except KeyboardInterrupt:
        note_on_every_rank("gradattr: interrupted.")
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _configure_process() -> None:
    """Change the settings that affect the whole process, which a library call must leave alone."""
    # Importing torch and transformers creates a million objects that stay alive. Searching them for garbage, several
    # times during the imports and again at exit, would take about two seconds.
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, 200)
    atexit.register(gc.freeze)
    # transformers and peft import these if they are installed, and they warn about parts that gradattr never uses.
    for library in ("torchao", "torch.utils._pytree", "bitsandbytes", "kernels"):
        logging.getLogger(library).setLevel(logging.ERROR)


def _run(words: list[str]) -> None:
    if not words or words[0] in ("-h", "--help", "--help-all", "help"):
        listing = "\n".join(f"  {name:9}{command.summary}" for name, command in COMMANDS.items())
        print(f"usage: gradattr COMMAND [options]\n\n{gradattr.__doc__}\n\n{listing}")
        print("\nFor more: gradattr COMMAND --help")
        return
    if words[0] == "--version":
        print(f"gradattr {gradattr.__version__}")
        return
    name, *words = words
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS)
        raise GradattrError(f"Unknown command {name}.{hint} The commands are {', '.join(COMMANDS)}.")
    command, options_class = COMMANDS[name], COMMAND_OPTIONS[name]
    if {"-h", "--help", "--help-all"} & set(words):
        print(full_help(name, options_class) if "--help-all" in words else short_help(name, options_class))
        return

    arguments, flags = _split(words, options_class)
    validate_options(options_class, flags)
    needed = [argument for argument in command.arguments if not argument.endswith("...")]
    if len(arguments) < len(needed):
        raise GradattrError(f"{needed[len(arguments)]} is missing. Usage: {usage(name)}")
    if len(arguments) > len(needed) == len(command.arguments):
        hint = " Join a flag's several values with commas, and put a pattern in quotes." if flags else ""
        raise GradattrError(f"Unexpected argument {arguments[len(needed)]!r}.{hint} Usage: {usage(name)}")

    if name == "score" and os.environ.get("WORLD_SIZE", "1") != "1":
        # In Python this must be asked for, since a script may well score on one rank alone.
        flags.setdefault("parallel", "ddp")
    result = getattr(gradattr, name)(*arguments, **flags)
    if command.prints_result and os.environ.get("RANK", "0") == "0":
        print(result)


def _split(words: list[str], options_class: type) -> tuple[list[str], dict[str, str]]:
    """Split the words into positional arguments and flags. Values stay text, and the command converts them."""
    known = {item.key: item for item in declared_options(options_class) if not item.python_only}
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
