"""Writing checkpoints so that they appear whole or not at all, and checking them before they are used."""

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
from gradattr.models.ranks import Ranks
from gradattr.utils.files import draft_folder, read_record, require_fields, write_record
from gradattr.utils.outputs import OutputFolder

CHECKPOINT = "checkpoint.json"
NUMBERED = re.compile(r"checkpoint-[0-9]+")
_WEIGHT_FILE = re.compile(r"(adapter_)?(model.*\.safetensors(\.index\.json)?|config\.json)")
_PEFT_MODEL_CARD = re.compile(r"---\n.*?\n---\n(.*)### Framework versions\s+- PEFT [0-9.]+(dev0)?\s*", re.DOTALL)
# Release 0.1.0 did not list a checkpoint's files. These are what it had transformers, peft and DeepSpeed write.
_USUAL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|moments(-\d+\.safetensors|\.json)|checkpoint\.json"
    r"|((adapter|generation|tokenizer|(video_|pre)*processor)_)?config\.json|(added_tokens|special_tokens_map)\.json"
    r"|(tokenizer|vocab|spiece|sentencepiece\.bpe)\.(json|txt|model)|merges\.txt|.*\.jinja"
    r"|.*_(optim|model)_states\.pt|(zero_to_fp32|(modeling|configuration|tokenization)_.*)\.py"
)


def checkpoints(out: Path) -> list[Path]:
    """From the earliest to the latest."""
    found = [path for path in out.glob("checkpoint-*") if NUMBERED.fullmatch(path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


@contextmanager
def new_checkpoint(out: Path, step: int, ranks: Ranks) -> Iterator[Path]:
    """A draft folder for all ranks to fill, which then takes its name in one move."""
    name = f"checkpoint-{step}"
    draft = draft_folder(out / name)
    with OutputFolder(out).write_folder(name) if ranks.first else nullcontext():
        try:
            ranks.wait()
            yield draft
            ranks.wait()
        except (OSError, SafetensorError) as error:
            raise GradattrError(
                f"Cannot write the checkpoint of step {step} in {out}: {error}. Earlier ones are whole, "
                "so make room and run the command again."
            ) from error
        if ranks.first:
            files = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
            write_record(draft / CHECKPOINT, read_record(draft / CHECKPOINT) | {"files": files})


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """Its record, in which all that resuming reads is as it should be."""
    record = read_record(path := folder / CHECKPOINT)
    require_fields(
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
        require_fields(path, record, scaling)
    return record


def require_moments(checkpoint: Path) -> None:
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


def lost_weights(checkpoint: Path) -> Path | None:
    """The first file of the checkpoint's model that is missing, or whose weights are not the ones that were saved."""
    listed = _listed_files(checkpoint) or [path.name for path in checkpoint.glob("*")]
    names = [name for name in listed if _WEIGHT_FILE.fullmatch(name)]
    if not any(name.endswith(".safetensors") for name in names):
        return checkpoint / "*model.safetensors"
    folder = OutputFolder(checkpoint, recognize=_opens)
    for name in names:
        if not (checkpoint / name).is_file() or (name.endswith(".safetensors") and folder.first_changed(name)):
            return checkpoint / name
    return None


def is_checkpoint_file(path: Path) -> bool:
    """Whether gradattr wrote this file, in a checkpoint from before checkpoints had a manifest."""
    checkpoint = next((folder for folder in path.parents[:3] if (folder / CHECKPOINT).is_file()), None)
    if checkpoint is None or not _record_of(checkpoint).keys() >= {"previous_step", "mean_lr", "engine"}:
        return False
    if path.name == "README.md" and not _is_blank_model_card(path):
        return False
    if listed := _listed_files(checkpoint):
        return path.relative_to(checkpoint).as_posix() in listed
    return bool(_USUAL_FILE.fullmatch(path.name))


def _is_blank_model_card(path: Path) -> bool:
    match = _PEFT_MODEL_CARD.fullmatch(path.read_text("utf-8", "replace"))
    return match is not None and match[1].split() == ModelCard.from_template(ModelCardData()).text.split()


def _record_of(checkpoint: Path) -> dict[str, Any]:
    with suppress(GradattrError):
        return read_record(checkpoint / CHECKPOINT)
    return {}


def _listed_files(checkpoint: Path) -> list[str]:
    listed = _record_of(checkpoint).get("files")
    return list(map(str, listed)) if isinstance(listed, list) else []


def _opens(weights: Path) -> bool:
    with suppress(OSError, SafetensorError), safe_open(weights, "pt"):
        return True
    return False
