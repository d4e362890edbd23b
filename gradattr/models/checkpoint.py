"""Finds the files of a model or adapter, in a folder or on the Hugging Face Hub, for the code that loads them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file, extract_commit_hash

from gradattr.errors import GradattrError
from gradattr.models.memory import is_out_of_memory


def is_hub_name(name: object) -> bool:
    """Return whether `name` should be looked up on the Hub, because it is no local path."""
    return isinstance(name, str) and not Path(name).exists() and not _looks_like_path(name)


def find_file(folder_or_repo: str, file: str, revision: str | None = None) -> Path | None:
    """Return the path of a file in a folder or Hub repository, downloading it if needed, or None if it is absent."""
    if not is_hub_name(folder_or_repo):
        return Path(folder_or_repo, file) if Path(folder_or_repo, file).is_file() else None
    try:
        path = cached_file(folder_or_repo, file, revision=revision)
    except (OSError, ValueError):
        return None
    return Path(path) if path else None


def read_state(path: Path) -> dict[str, Any]:
    """Read a JSON file in which a trainer describes a checkpoint. The result is empty if there is no such file."""
    try:
        return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (OSError, ValueError, TypeError, RecursionError):
        raise GradattrError(f"{path} is damaged. Remove it, and give the training's settings as flags.") from None


def adapter_folder(checkpoint: str | Path) -> Path | None:
    """The folder with a checkpoint's adapter, or None if the checkpoint has no adapter.

    peft saves the adapter named `default` in the checkpoint itself, and any other in a subfolder of its name. The
    subfolder `ref` holds the frozen reference of TRL's DPO, which is not the adapter that was trained.
    """
    checkpoint = Path(checkpoint)
    if (checkpoint / "adapter_config.json").is_file():
        return checkpoint
    if (checkpoint / "config.json").is_file():
        return None
    subfolders = sorted(path.parent for path in checkpoint.glob("*/adapter_config.json"))
    # If the folder is a whole training run, its checkpoints (or links to them) are not named adapters.
    trained = [path for path in subfolders if path.name != "ref" and not path.resolve().name.startswith("checkpoint-")]
    if len(trained) > 1:
        raise GradattrError(
            f"{checkpoint} holds several adapters ({', '.join(path.name for path in trained)}). "
            f"Name the folder of the one that you mean, such as {trained[0]}."
        )
    return trained[0] if trained else None


def checkpoint_of(adapter: str | Path) -> Path:
    """The Trainer checkpoint that has this adapter in a subfolder, or else the adapter's own folder."""
    adapter = Path(adapter)
    if (adapter.parent / "training_args.bin").is_file():
        with suppress(GradattrError):  # with several adapters, nothing says which one the Trainer trained
            if adapter_folder(adapter.parent) == adapter:
                return adapter.parent
    return adapter


def commit_of(model: str, revision: str | None) -> str | None:
    """Return the commit that a Hub model's branch or tag points to now."""
    with wrap_load_errors("model", model):
        return extract_commit_hash(cached_file(model, "config.json", revision=revision), None) or revision


@contextmanager
def wrap_load_errors(what: str, name: str) -> Iterator[None]:
    """Turn any failure to load `name` into a GradattrError. `what` is `model`, `adapter` or `tokenizer`."""
    if Path(name).is_file() or (_looks_like_path(name) and not Path(name).exists()):
        raise GradattrError(f"The {what} {name} is not a folder. If it has moved, give its new path with --{what}.")
    try:
        yield
    except Exception as error:
        if isinstance(error, GradattrError) or is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            cause = "it comes with its own Python code. If you trust that code, add --trust-remote-code."
        raise GradattrError(f"Cannot load the {what} {name}: {_explain_wrong_folder(what, name) or cause}") from error


def _looks_like_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).is_absolute()


def _explain_wrong_folder(what: str, name: str) -> str | None:
    """Explain the mistake if the folder holds something other than what was asked for."""
    folder = Path(name)
    if what == "tokenizer" or (folder / "adapter_config.json").is_file():
        return None
    if (folder / "config.json").is_file():
        return "it is a whole model. Give it with --model." if what == "adapter" else None
    saved = sorted(folder.glob("checkpoint-[0-9]*"), key=lambda path: (len(path.name), path.name))
    return f"it is a training run. Name one of its checkpoints, such as {saved[-1]}." if saved else None
