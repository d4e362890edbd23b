"""Reads how a checkpoint was trained from the arguments that were saved with it, for runs that have no record.

`collect --follow` and `trace` use this to give rows the columns, tokens, labels and loss that the trainer gave them.
Nothing is guessed: if the result would depend on something that was not saved, an error names the flag to give.
"""

import json
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gradattr.collection.learning_rates import read_trainer_arguments
from gradattr.collection.spec import GradientSpec
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.collect import ObjectiveOptions
from gradattr.config.data import RowOptions, TokenOptions, is_jinja
from gradattr.config.declare import as_flags, keys, non_default_options, parse_subset
from gradattr.data import IGNORED, RowFlag, Rows, is_missing
from gradattr.data.chat.templates import ChatTemplate
from gradattr.data.shapes.messages import holds_messages
from gradattr.data.shapes.schema import EXCHANGE, IDS, MESSAGES, PAIR, SYSTEMS, TEXT
from gradattr.data.validation import capture_notes
from gradattr.errors import GradattrError
from gradattr.models.checkpoint import find_file
from gradattr.training.record.training_run import TrainingRun, numbered_checkpoints, open_run
from gradattr.utils.console import note
from gradattr.utils.files import read_record

COLUMN_OPTIONS = {
    *("messages_column", "text_column", "pair_columns", "file_options"),
    *("prompt_column", "response_column", "prompt_template", "response_template"),
}
_DATA_OPTIONS = {"limit", "split", "subset", "data_revision"}  # which rows are read, and not what is done with them
# Each of TRL's trainers is recognized by arguments that only it has.
_TRL_TRAINERS = {
    "SFT": {"dataset_text_field", "completion_only_loss"},
    "KTO": {"desirable_weight"},
    "DPO": {"f_divergence_type"},
}
# The arguments of TRL's trainers that change the loss, with the values that leave it the usual one.
_USUAL_SFT_LOSS: dict[str, list[Any]] = {"loss_type": ["nll", "chunked_nll"], "label_smoothing_factor": [0]}
_USUAL_DPO_LOSS: dict[str, list[Any]] = {
    "loss_type": ["sigmoid", ["sigmoid"]],
    "f_divergence_type": ["reverse_kl"],
    "label_smoothing": [0],
    "ld_alpha": [],
    "rpo_alpha": [],
    "use_weighting": [False],
    "sync_ref_model": [False],
}


@dataclass
class Settings:
    """The options of `collect` that a checkpoint makes certain, and those that the user has to give."""

    certain: dict[str, Any] = field(default_factory=dict)  # options of collect
    unknown: dict[str, str] = field(default_factory=dict)  # for each option, the error if it is not given

    def token_options(self, user_options: Set[str]) -> dict[str, Any]:
        """Return the certain token options that are not defaults, and that the user did not give."""
        options = non_default_options(parse_subset(TokenOptions, self.certain))
        return {key: value for key, value in options.items() if key not in user_options and value is not None}

    def resolve(self, user_options: Set[str], objective: str | None, reference: str | None) -> dict[str, Any]:
        """Return the certain options that the user did not give, or raise an error for unknown ones that are missing.

        `objective` and `reference` are the user's choices, if any.
        """
        options = self.token_options(user_options)
        objective = objective or self.certain.get("objective")
        if objective == self.certain.get("objective"):
            options |= {key: self.certain.get(key) for key in keys(ObjectiveOptions)}
        if objective in ("dpo", "drift") and reference:
            options["reference"] = reference
        settled = user_options | {"reference"} if reference or objective != "dpo" else user_options
        if messages := [message for key, message in self.unknown.items() if key not in settled]:
            raise GradattrError("\n".join(dict.fromkeys(messages)))
        return {key: value for key, value in options.items() if key not in user_options and value is not None}


def with_saved_settings(
    spec: GradientSpec, rows: Rows, row_tokenizer: ModelTokenizer
) -> tuple[GradientSpec, Rows, dict[str, Any]]:
    """Apply a Trainer's saved settings when --follow names a run without a record. Otherwise nothing changes.

    Returns the spec with the trainer's objective, the rows read with its columns, and its token options.
    """
    if not spec.follow or spec.record or spec.like is not None:
        return spec, rows, {}
    run = open_run(spec.follow)
    saved = SavedTraining(str(run.final), run, "--reference")
    if run.record or not saved.is_from_trainer:
        return spec, rows, {}
    first_row = next((row.values for row in rows if not row.fault), {})
    if columns := saved.default_columns(first_row, spec.given):
        rows = Rows(rows.readers, replace(rows.options, **columns), prefix="")
        rows.check()
    settings = saved.settings(rows, first_row, row_tokenizer, is_adapter=spec.loading.adapter is not None)
    user_options = spec.given | {"objective"} if spec.loss_fn else spec.given
    objective = spec.objective.objective if "objective" in user_options else None
    options = settings.resolve(user_options, objective, spec.objective.reference)
    note_saved_options(columns | options, str(run.final))
    objective_options = {key: options.pop(key) for key in keys(ObjectiveOptions) if key in options}
    return replace(spec, objective=replace(spec.objective, **objective_options)), rows, options


def note_saved_options(options: dict[str, Any], checkpoint: str | None) -> None:
    if options:
        shown = {key: "TEMPLATE" if is_jinja(str(value)) else value for key, value in options.items()}
        note(f"Using {as_flags(shown)}, as {checkpoint} was trained.")


class SavedTraining:
    """What a checkpoint, or the record of its run, says about its training. A live model has no checkpoint."""

    def __init__(self, checkpoint: str | None, run: TrainingRun | None, reference_flag: str) -> None:
        """`reference_flag` is how the command lets the user name the model from before training."""
        self.checkpoint, self._run, self._reference_flag = checkpoint, run, reference_flag
        self.record = run.record if run and run.record and run.record.version > 1 else None
        path = find_file(checkpoint, "checkpoint.json") if checkpoint else None
        self._gradattr = read_record(path) if path else {}
        arguments = None
        if self.record and self.record.trainer["class"] != "gradattr":
            arguments = self.record.trainer["arguments"]
        elif checkpoint and (path := find_file(checkpoint, "training_args.bin")):
            arguments = read_trainer_arguments(path)
        self.is_from_trainer = arguments is not None  # a Hugging Face Trainer, such as one of TRL's
        self._arguments: dict[str, Any] = arguments or {}
        self._trainer = next((name for name, marks in _TRL_TRAINERS.items() if marks <= self._arguments.keys()), None)
        # KTO's gradient is that of the plain loss, signed by the row's label and scaled, so it needs no record.
        self.is_kto = self._trainer == "KTO"

    @property
    def start(self) -> str | None:
        """The adapter or whole model that training started from, if that is saved."""
        if self.record:
            return str(self.record.start)
        if settings := self._gradattr.get("settings"):
            return None if settings.get("from_scratch") else settings.get("adapter") or settings.get("model")
        return self._reference_adapter()

    def default_columns(self, first_row: dict[str, Any], user_options: Set[str]) -> dict[str, Any]:
        """Return the trainer's row options that still apply. Naming any column replaces all of the trainer's."""
        overridden = user_options | COLUMN_OPTIONS if user_options & COLUMN_OPTIONS else user_options
        return {key: value for key, value in self._columns(first_row).items() if key not in overridden}

    def _columns(self, first_row: dict[str, Any]) -> dict[str, Any]:
        """Return the row options that select the columns which the trainer read."""
        if self._gradattr and (path := Path(str(self.checkpoint)).resolve().parent / "run.json").is_file():
            options = non_default_options(
                parse_subset(RowOptions, read_record(path).get("data", {}).get("row_options", {}))
            )
            return {key: value for key, value in options.items() if key not in _DATA_OPTIONS}
        filled = {name for name, value in first_row.items() if not is_missing(value)}
        if self._trainer is None or "input_ids" in filled:
            return {}
        if self._trainer == "DPO":
            prompt = {"prompt_column": "prompt"} if "prompt" in filled else {}
            return {"pair_columns": ("chosen", "rejected"), **prompt} if {"chosen", "rejected"} <= filled else {}
        if {"prompt", "completion"} <= filled:
            weights = {"weight_column": "label"} if self.is_kto else {}
            return {"prompt_column": "prompt", "response_column": "completion", **weights}
        if self.is_kto:
            return {}
        for name in ("messages", "conversations"):
            if holds_messages(first_row.get(name)):
                return {"messages_column": name}
        return {"text_column": name} if (name := self._arguments["dataset_text_field"]) in filled else {}

    def settings(
        self, rows: Rows, first_row: dict[str, Any], row_tokenizer: ModelTokenizer, *, is_adapter: bool
    ) -> Settings:
        """Work out the token options and the objective with which these rows were trained."""
        settings, kind = Settings(), rows.shapes[0].kind
        if trained_with := self._gradattr.get("settings"):
            settings.certain |= self._gradattr.get("tokens", {})
            if trained_with.get("objective") == "dpo":
                settings.certain |= {"objective": "dpo", "beta": trained_with.get("beta")}
            return settings
        if self._trainer is not None:
            self._add_trl_tokens(settings, rows, first_row, row_tokenizer)
        elif self.is_from_trainer and kind in (EXCHANGE, MESSAGES):
            settings.unknown["loss_on"] = (
                f"{self.checkpoint} does not say which tokens of a conversation it was trained on. Give --loss-on "
                "(assistant or all), and --chat-format and --max-length unless training used the defaults."
            )
        if self._trainer == "DPO":
            self._add_dpo_objective(settings, is_adapter=is_adapter)
        elif kind == PAIR:
            settings.unknown["objective"] = (
                f"{self.checkpoint or 'The model'} does not say which loss these pairs were trained with. Give "
                "--objective dpo with its --beta, or --objective loss for the chosen reply's minus the rejected one's."
            )
        elif not self.is_kto:
            self._check_loss(settings, _USUAL_SFT_LOSS, "loss")
        return settings

    def _add_trl_tokens(
        self, settings: Settings, rows: Rows, first_row: dict[str, Any], row_tokenizer: ModelTokenizer
    ) -> None:
        shape = rows.shapes[0]
        prepared_by_trl = not (self._arguments.get("dataset_kwargs") or {}).get("skip_prepare_dataset")
        if prepared_by_trl:
            self._add_trl_length(settings, rows, row_tokenizer)
        if shape.kind == IDS:
            masked = "completion_mask" in first_row and "labels" not in first_row
            if masked and self._trainer == "SFT" and not self._arguments["completion_only_loss"]:
                settings.unknown["loss_on"] = (
                    f"{self.checkpoint} was trained without completion_only_loss, so TRL ignored the column "
                    "completion_mask. Remove it from --data, or give --loss-on completion to use it anyway."
                )
        elif shape.kind == TEXT:
            return
        elif prepared_by_trl and self._trl_reads(rows, first_row):
            self._add_trl_labels(settings, rows, first_row, row_tokenizer)
        else:
            settings.unknown["chat_format"] = settings.unknown["loss_on"] = (
                f"It is not known how {self.checkpoint} formatted the columns {', '.join(shape.used)}, because TRL "
                "did not read them itself. Give the formatted text with --text-column, or say how it was made with "
                "--chat-format and --loss-on."
            )

    def _trl_reads(self, rows: Rows, first_row: dict[str, Any]) -> bool:
        """Tell whether TRL reads all the columns that gradattr uses of these rows, and in the same roles."""
        shape = rows.shapes[0]
        if not self._columns(first_row) and not non_default_options(rows.options).keys() & COLUMN_OPTIONS:
            return False
        extras = (first_row.get(shape.extras.get(part, "")) for part in (*SYSTEMS, "history"))
        if shape.kind != MESSAGES and any(isinstance(cell, (str, list)) and cell for cell in extras):
            return False
        return shape.kind != EXCHANGE or shape.columns == {"prompt": "prompt", "response": "completion"}

    def _add_trl_labels(
        self, settings: Settings, rows: Rows, first_row: dict[str, Any], row_tokenizer: ModelTokenizer
    ) -> None:
        shape = rows.shapes[0]
        if not any(holds_messages(first_row.get(column)) for column in shape.columns.values()):
            settings.certain["chat_format"] = "raw"
        loss_on_all = shape.kind == MESSAGES or self._arguments.get("completion_only_loss") is False
        settings.certain["loss_on"] = "all" if loss_on_all else "completion"
        if not self._arguments.get("assistant_only_loss"):
            return
        if chat_format := _template_with_tags(row_tokenizer.tokenizer):
            settings.certain |= {"chat_format": chat_format, "loss_on": "generation"}
        if not chat_format or not (loss_on_all or _tags_lie_in_completions(rows, row_tokenizer, chat_format)):
            settings.unknown["loss_on"] = (
                f"It is not known which tokens assistant_only_loss selected when {self.checkpoint} was trained. Give "
                "the nearest value of --loss-on (assistant, last or completion), or --loss-on generation with the "
                "template that it used as --chat-format FILE.jinja."
            )

    def _add_trl_length(self, settings: Settings, rows: Rows, row_tokenizer: ModelTokenizer) -> None:
        length, packed = self._arguments.get("max_length"), self._arguments.get("packing")
        if packed and (strategy := self._arguments.get("packing_strategy")) != "bfd":
            if not self.record:
                note(f"Packing ({strategy}) split long rows over several blocks. Here each row is scored whole.")
        elif packed or self._arguments.get("truncation_mode", "keep_start") == "keep_start":
            settings.certain["max_length"] = length
        elif length:
            with capture_notes(), row_tokenizer(rows, TokenOptions(max_length=length)) as examples:
                if examples.count(RowFlag.TRUNCATED):
                    settings.unknown["max_length"] = (
                        f"{self.checkpoint} was trained on the last {length:,} tokens of long rows (truncation_mode), "
                        "and gradattr keeps the first. Give rows of input_ids as they were cut, or set --max-length."
                    )

    def _add_dpo_objective(self, settings: Settings, *, is_adapter: bool) -> None:
        self._check_loss(settings, _USUAL_DPO_LOSS, "dpo")
        reference = self._reference_adapter()
        settings.certain |= {"objective": "dpo", "beta": self._arguments["beta"], "reference": reference}
        # The final weights in a version 1 record were saved without TRL's reference.
        if reference is None and not (is_adapter and self._trainer_saves()):
            settings.unknown["reference"] = (
                f"DPO's loss needs the model from before training, and {self.checkpoint} does not name it. "
                f"Give {self._reference_flag}."
            )

    def _check_loss(self, settings: Settings, usual: dict[str, list[Any]], nearest: str) -> None:
        for name, values in usual.items():
            value = self._arguments.get(name)
            if value is not None and value not in values:
                settings.unknown["objective"] = (
                    f"{self.checkpoint} was trained with {name}={json.dumps(value, default=str)}, a loss that "
                    f"gradattr does not compute. To score the rows by the usual one, give --objective {nearest}."
                )

    def _trainer_saves(self) -> list[str]:
        """The folders in which the trainer itself saved this model, or its checkpoints."""
        if self._run is None or self._run.record is None:
            return [self.checkpoint] if self.checkpoint else []
        folders = [self._run.folder, *numbered_checkpoints(self._run.folder).values()]
        return [str(folder) for folder in folders if (folder / "adapter_config.json").is_file()]

    def _reference_adapter(self) -> str | None:
        """When DPO or KTO continues an adapter, TRL saves a frozen copy of it as `ref`."""
        for folder in self._trainer_saves() if self._trainer in ("DPO", "KTO") else ():
            if config := find_file(folder, "ref/adapter_config.json"):
                find_file(folder, "ref/adapter_model.safetensors")  # downloads it, if the folder is on the hub
                return str(config.parent)
        return None


def _template_with_tags(tokenizer: Any) -> str | None:
    """The --chat-format that TRL uses for assistant_only_loss. It has its own versions of the common templates."""
    with suppress(ImportError, TypeError, ValueError):  # TRL is missing or older, or does not know this template
        from trl.chat_template_utils import get_training_chat_template

        if template := get_training_chat_template(tokenizer, require_prefix_preservation=False):
            return template
    return "auto" if tokenizer.chat_template and ChatTemplate(tokenizer, None).has_generation_tags else None


def _tags_lie_in_completions(rows: Rows, row_tokenizer: ModelTokenizer, chat_format: str) -> bool:
    """Tell whether every token inside the template's generation tags is also part of its row's completion."""
    with (
        capture_notes(),
        row_tokenizer(rows, TokenOptions(chat_format=chat_format, loss_on="generation")) as tagged,
        row_tokenizer(rows, TokenOptions(chat_format=chat_format, loss_on="completion")) as completions,
    ):
        labels = ((tagged.sequences(row)[0][1], completions.sequences(row)[0][1]) for row in range(len(tagged)))
        return all((in_tags[in_completion == IGNORED] == IGNORED).all() for in_tags, in_completion in labels)
