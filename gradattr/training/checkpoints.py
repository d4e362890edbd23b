"""Lists the checkpoints of `gradattr train`, writes them atomically, and checks them before they are used."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from safetensors import SafetensorError, safe_open

from gradattr.errors import GradattrError
from gradattr.gradients.optimizer_state import native
from gradattr.models.distributed.ranks import Ranks
from gradattr.utils.files import check_fields, draft_folder, read_record, write_record
from gradattr.utils.outputs import OutputFolder

CHECKPOINT = "checkpoint.json"  # in each checkpoint: its step, the run's settings and the engine's state
NUMBERED = re.compile(r"checkpoint-[0-9]+")
_WEIGHT_FILE = re.compile(r"(adapter_)?(model.*\.safetensors(\.index\.json)?|config\.json)")
_PEFT_MODEL_CARD = re.compile(r"---\n.*?\n---\n(.*)### Framework versions\s+- PEFT [0-9.]+(dev0)?\s*", re.DOTALL)
# Checkpoints of release 0.1.0 do not list their files. These are the files that such a checkpoint can contain.
_FILE_OF_UNLISTED_CHECKPOINT = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|moments(-\d+\.safetensors|\.json)|checkpoint\.json"
    r"|((adapter|generation|tokenizer|(video_|pre)*processor)_)?config\.json|(added_tokens|special_tokens_map)\.json"
    r"|(tokenizer|vocab|spiece|sentencepiece\.bpe)\.(json|txt|model)|merges\.txt|.*\.jinja"
    r"|.*_(optim|model)_states\.pt|(zero_to_fp32|(modeling|configuration|tokenization)_.*)\.py"
)


def checkpoints(out: Path) -> list[Path]:
    """Return the folder's checkpoints, from the earliest to the latest."""
    paths = [path for path in out.glob("checkpoint-*") if NUMBERED.fullmatch(path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("checkpoint-")))


@contextmanager
def new_checkpoint(path: Path, ranks: Ranks) -> Iterator[Path]:
    """Yield a temporary folder for all ranks to fill, then rename it to `path`."""
    draft = draft_folder(path)
    with OutputFolder(path.parent, is_checkpoint_file).write_folder(path.name) if ranks.first else nullcontext():
        try:
            ranks.wait()
            yield draft
            ranks.wait()
        except (OSError, SafetensorError) as error:
            raise GradattrError(
                f"Cannot write {path}: {error}. Earlier checkpoints are intact, "
                "so free some disk space and run the command again."
            ) from error
        if ranks.first:
            files = sorted(file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file())
            write_record(draft / CHECKPOINT, read_record(draft / CHECKPOINT) | {"files": files})


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """Return the content of checkpoint.json, after validating the fields that resuming reads."""
    path = folder / CHECKPOINT
    record = read_record(path)
    check_fields(
        path,
        record,
        {
            "step": lambda step: type(step) is int and folder.name in (f"checkpoint-{step}", "last"),
            "settings": lambda settings: isinstance(settings.get("identity", {}), dict),
            "settings.dtype": lambda dtype: dtype in ("float32", "bfloat16", "float16"),
            "engine": lambda engine: isinstance(engine, dict),
        },
    )
    if not record["settings"].get("zero"):
        scaling = {
            "engine.loss_scale": lambda scale: 0 < scale < math.inf,
            "engine.steps_at_scale": lambda steps: type(steps) is int and steps >= 0,
        }
        check_fields(path, record, scaling)
    return record


def check_optimizer_state(checkpoint: Path) -> None:
    """Raise if the checkpoint's optimizer state is missing or damaged."""
    folder = checkpoint / native.FOLDER
    try:
        states = [entry.state for entry in native.read_native(folder).values()]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, SafetensorError):
        states = []
    if not states or not all(len(state) > 1 and type(state["step"]) is int and state["step"] > 0 for state in states):
        raise GradattrError(
            f"{folder / native.INDEX} or a file that it lists is missing or damaged. "
            f"Move {checkpoint} away, to resume from the checkpoint before."
        )


def first_damaged_model_file(checkpoint: Path) -> Path | None:
    """Return the first of the checkpoint's model files that is missing or has changed since it was saved."""
    listed = _listed_files(checkpoint) or [path.name for path in checkpoint.glob("*")]
    names = [name for name in listed if _WEIGHT_FILE.fullmatch(name)]
    if not any(name.endswith(".safetensors") for name in names):
        return checkpoint / "*model.safetensors"
    folder = OutputFolder(checkpoint, recognize=_is_valid_safetensors)
    for name in names:
        if not (checkpoint / name).is_file() or (name.endswith(".safetensors") and folder.first_changed(name)):
            return checkpoint / name
    return None


def is_checkpoint_file(path: Path) -> bool:
    """Return whether gradattr wrote this file. This is asked only for checkpoints that have no manifest."""
    checkpoint = next((folder for folder in path.parents[:3] if (folder / CHECKPOINT).is_file()), None)
    if checkpoint is None or not _read_or_empty(checkpoint).keys() >= {"previous_step", "mean_lr", "engine"}:
        return False
    if path.name == "README.md" and not _is_blank_model_card(path):
        return False
    if listed := _listed_files(checkpoint):
        return path.relative_to(checkpoint).as_posix() in listed
    return bool(_FILE_OF_UNLISTED_CHECKPOINT.fullmatch(path.name))


def _is_blank_model_card(path: Path) -> bool:
    """Return whether this README is still the template that peft wrote."""
    match = _PEFT_MODEL_CARD.fullmatch(path.read_text("utf-8", "replace"))
    return match is not None and match[1].split() == ModelCard.from_template(ModelCardData()).text.split()


def _read_or_empty(checkpoint: Path) -> dict[str, Any]:
    with suppress(GradattrError):
        return read_record(checkpoint / CHECKPOINT)
    return {}


def _listed_files(checkpoint: Path) -> list[str]:
    listed = _read_or_empty(checkpoint).get("files")
    return list(map(str, listed)) if isinstance(listed, list) else []


def _is_valid_safetensors(weights: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(weights, "pt"):
        return True
    return False
