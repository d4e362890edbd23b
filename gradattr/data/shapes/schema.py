"""Detects a row's shape from its column names and the user's flags, and looks up columns by name.

A shape says which column is the prompt, the response, the messages and so on. To add one, detect it in
`ShapeDetector._from_names` and read it in content.py.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from gradattr.config.data import RowOptions
from gradattr.config.declare import flag
from gradattr.data.validation import BadRow
from gradattr.errors import GradattrError, did_you_mean

_FIELD = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}]+)\}")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


IDS, MESSAGES, EXCHANGE, PAIR, TEXT = "token ids", "messages", "prompt and reply", "preference pair", "text"

_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "problem", "query")
_REPLIES = ("completion", "response", "output", "answer", "solution")
# Beside a prompt these probably belong in it, and beside `text` the others are probably its reply.
_CONTEXTS = ("input", "context", "body", "passage", "story", "paragraph", "article", "choices", "options")
_OTHER_REPLIES = ("code", "summary", "target", "translation", "reply", "chosen", "rejected")
_KNOWN = {"text", "input_ids", "chosen", "rejected", "input", *_MESSAGES, *_PROMPTS, *_REPLIES}

SYSTEMS = ("system", "system_prompt", "system_instruction", "systeminstruction")
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
# Columns that show packing: with each document's length, where each starts or ends, or each token's document.
LENGTHS = ("seq_lengths", "seq_lens", "seqlens", "doc_lens", "sequence_lengths", "document_lengths", "doc_lengths")
BOUNDS = ("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q", "cu_seqlens_q", "cu_doc_lens", "seq_start_id", "seq_boundaries")
SEGMENTS = ("attention_mask", "seq_idx", "segment_ids", "document_ids", "doc_ids", "sequence_ids")
POSITIONS = ("position_ids", "input_pos")
_CHAT_EXTRAS = (*SYSTEMS, "history", "tools", "chat_template_kwargs", "enable_thinking")
CHAT_SETTINGS = {*_CHAT_EXTRAS, "functions"} - {"history"}
_EXTRAS = {
    IDS: ("labels", "attention_mask", *TOKEN_MASKS, *LENGTHS, *POSITIONS, *BOUNDS, *SEGMENTS[1:]),
    MESSAGES: (*_CHAT_EXTRAS, "functions"),
    TEXT: (),
}

# Words in a column's name that mean something to a trainer. The first kind that has one of its words counts.
_MEANINGS = {
    "mask": "mask masks masked loss train trainable training ignore",
    "weight": "weight weights reward rewards advantage advantages score scores rating",
    "label": "label labels kto desirable undesirable",
    "reasoning": "reasoning thinking think thought thoughts cot rationale",
    "rejected": "rejected chosen preferred dispreferred negative",
    "packing": "packed packing seqlens",
    "prompt": "system sys developer history tool tools functions call documents context instruction "
    "image images pixel video videos audio audios",
}
# These count only as a whole name, because they are words in many unrelated names.
_WHOLE_NAMES = {"input": "prompt", "correct": "label", "is_correct": "label"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@dataclass(frozen=True)
class Shape:
    """How a row is read: its kind, and the column that plays each part, such as prompt or response."""

    kind: str
    columns: dict[str, str]  # part, such as "prompt" -> column name
    extras: dict[str, str] = field(default_factory=dict)  # the same, for parts that a row may lack
    fields: dict[str, str] = field(default_factory=dict)  # template field -> column
    alternative: str = ""  # the flags that would give another likely reading

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys([*self.fields.values(), *self.columns.values(), *self.extras.values()]))


class ShapeDetector:
    """Finds the Shape of a set of columns, from the flags first and then from the usual column names.

    Ambiguous columns raise BadRow, with the flags that would settle the question.
    """

    def __init__(self, options: RowOptions, prefix: str) -> None:
        self._options, self._prefix = options, prefix
        self._check_flags()

    def flag(self, key: str) -> str:
        return flag(self._prefix + key)

    def known_columns(self) -> set[str]:
        """Return the normalized column names by which the CSV reader recognizes a header."""
        options = self._options
        named = [
            getattr(options, f"{part}_column") for part in ("messages", "prompt", "response", "text", "span", "weight")
        ]
        named += [*(options.pair_columns or ())]
        named += template_fields(options.prompt_template or "") + template_fields(options.response_template or "")
        return _KNOWN | {normalize_name(name) for name in named if name}

    def detect(self, columns: tuple[str, ...]) -> Shape:
        shape = self._from_flags(columns) or self._from_names(columns)
        for part in _EXTRAS.get(shape.kind, _CHAT_EXTRAS):
            column_name = find_column(columns, part)
            if column_name is not None and column_name not in shape.used:
                shape.extras[part] = column_name
        if self._options.span_column:
            if shape.kind in (IDS, PAIR):
                raise BadRow(f"{self.flag('span_column')} is for conversations and text, and this is {shape.kind}")
            shape.extras["span"] = self._column_for_option(columns, "span_column")
        if self._options.weight_column:
            shape.extras["weight"] = self._column_for_option(columns, "weight_column")
        if self._options.chunk_length and shape.kind not in (IDS, TEXT):
            raise BadRow(f"{self.flag('chunk_length')} is for text and token ids, and this is {shape.kind}")
        return shape

    def check_kto_label(self, values: Mapping[str, Any], shape: Shape) -> None:
        """Refuse a reply that KTO data marks as unwanted, since its gradient would have the wrong sign."""
        options, part = self._options, "messages" if shape.kind == MESSAGES else "response"
        is_named = options.weight_column or getattr(options, f"{part}_column")
        if is_named or part not in shape.columns:
            return
        for column in ("label", "kto_tag"):
            if column not in shape.used and str(values.get(column)).lower() == "false":
                raise BadRow(
                    f"{column} is false, which in KTO data marks an unwanted reply. To count such replies negatively "
                    f"give {self.flag('weight_column')} {column}; to learn them like any other give "
                    f"{self.flag(part + '_column')} {shape.columns[part]}"
                )

    def _check_flags(self) -> None:
        options = self._options
        prompts, replies = ("prompt_column", "prompt_template"), ("response_column", "response_template")
        whole = ("messages_column", "text_column")
        for exclusive_keys in ((*whole, *prompts), (*whole, *replies, "pair_columns")):
            flags_set = [self.flag(key) for key in exclusive_keys if getattr(options, key)]
            if len(flags_set) > 1:
                raise GradattrError(f"{flags_set[0]} and {flags_set[1]} exclude each other. Give one of them.")
        if options.pair_columns and not len(set(options.pair_columns)) == len(options.pair_columns) == 2:
            raise GradattrError(f"{self.flag('pair_columns')} takes two columns, the chosen one first: good,bad.")

    def _column_for_option(self, columns: tuple[str, ...], key: str) -> str:
        return named_column(columns, getattr(self._options, key), self.flag(key))

    def _from_flags(self, columns: tuple[str, ...]) -> Shape | None:
        options = self._options
        if options.text_column:
            return Shape(TEXT, {"text": self._column_for_option(columns, "text_column")})
        if options.messages_column:
            return Shape(MESSAGES, {"messages": self._column_for_option(columns, "messages_column")})
        shape = Shape(EXCHANGE, {})
        for part in ("prompt", "response"):
            if getattr(options, f"{part}_column"):
                shape.columns[part] = self._column_for_option(columns, f"{part}_column")
            for name in template_fields(getattr(options, f"{part}_template") or ""):
                shape.fields[name] = named_column(columns, name, self.flag(f"{part}_template"))
        for part, name in zip(("chosen", "rejected"), options.pair_columns or (), strict=False):
            shape.columns[part] = named_column(columns, name, self.flag("pair_columns"))
        if not (shape.columns or options.prompt_template or options.response_template):
            return None
        return self._fill_missing_parts(shape, columns)

    def _from_names(self, columns: tuple[str, ...]) -> Shape:
        def present(*names: str) -> list[str]:
            return _find_columns(columns, names)

        texts, messages, replies = present("text"), present(*_MESSAGES), present(*_REPLIES)
        exchange = bool(replies and present(*_PROMPTS))
        pair = len(present("chosen", "rejected")) == 2
        alternative = f"{self.flag('text_column')} {texts[0]}" if texts else ""
        if ids := present("input_ids"):
            alternative = f"{self.flag('messages_column')} {messages[0]}" if messages else alternative
            return Shape(IDS, {"input_ids": ids[0]}, alternative=alternative)
        if len(openai_columns := present("input", "preferred_output", "non_preferred_output")) == 3:  # OpenAI's pairs
            return Shape(PAIR, dict(zip(("prompt", "chosen", "rejected"), openai_columns, strict=True)))
        if pair and (messages or exchange):
            key, column = ("messages_column", messages[0]) if messages else ("response_column", replies[0])
            raise BadRow(
                f"the columns allow two readings. For preference pairs give {self.flag('pair_columns')} "
                f"chosen,rejected; for one reply a row give {self.flag(key)} {column}"
            )
        if messages and replies and not exchange:
            raise BadRow(
                f"the columns allow two readings. If {replies[0]} is the next turn give {self.flag('prompt_column')} "
                f"{messages[0]}; if not, give {self.flag('messages_column')} {messages[0]}"
            )
        if pair and not present(*_PROMPTS) and (others := present(*_CONTEXTS, "text")):
            raise BadRow(
                f"{others[0]} may be the prompt of these pairs. If so give {self.flag('prompt_column')} {others[0]}; "
                f"to leave it out give {self.flag('pair_columns')} chosen,rejected"
            )
        if pair:
            return self._fill_missing_parts(
                Shape(PAIR, {part: present(part)[0] for part in ("chosen", "rejected")}), columns
            )
        if messages:
            alternative = f"{self.flag('response_column')} {replies[0]}" if exchange else alternative
            return Shape(
                MESSAGES, {"messages": self._only_candidate(messages, "messages_column")}, alternative=alternative
            )
        if exchange:
            return self._fill_missing_parts(Shape(EXCHANGE, {}, alternative=alternative), columns)
        if texts and (others := present(*_REPLIES, *_OTHER_REPLIES, *_PROMPTS)):
            prompt, reply = (others[0], texts[0]) if normalize_name(others[0]) in _PROMPTS else (texts[0], others[0])
            raise BadRow(
                f"{texts[0]} beside {others[0]} allows two readings. For a prompt and its reply give "
                f"{self.flag('prompt_column')} {prompt} {self.flag('response_column')} {reply}; "
                f"for plain documents give {alternative}"
            )
        if texts:
            return Shape(TEXT, {"text": texts[0]})
        if contents := present("contents"):  # Gemini's name, last because search indexes use it for other things
            return Shape(MESSAGES, {"messages": contents[0]})
        raise BadRow(
            f"no known shape has the columns that are filled here ({format_list(columns)}). "
            "Add what is missing, or give "
            f"{self.flag('prompt_column')} and {self.flag('response_column')}, {self.flag('messages_column')}, "
            f"or {self.flag('text_column')}"
        )

    def _fill_missing_parts(self, shape: Shape, columns: tuple[str, ...]) -> Shape:
        """Find by their usual names the reply and the prompt that no flag has named."""
        options, parts = self._options, shape.columns

        def unused(*names: str) -> list[str]:
            return [column for column in _find_columns(columns, names) if column not in shape.used]

        if not ("response" in parts or "chosen" in parts or options.response_template):
            if len(unused("chosen", "rejected")) == 2 and not unused(*_REPLIES):
                parts.update(chosen=unused("chosen")[0], rejected=unused("rejected")[0])
            else:
                parts["response"] = self._only_candidate(unused(*_REPLIES), "response_column")
        if not ("prompt" in parts or options.prompt_template):
            prompts = unused(*_PROMPTS) or unused(*_MESSAGES)
            if prompts or "chosen" not in parts:
                parts["prompt"] = prompt = self._only_candidate(prompts, "prompt_column")
                if normalize_name(prompt) == "instruction" and (inputs := unused("input", "context")):
                    shape.extras["input"] = inputs[0]
                if contexts := unused(*_CONTEXTS):
                    raise BadRow(
                        f"{contexts[0]} may be part of the prompt. To include it give {self.flag('prompt_template')} "
                        f"'{{{contexts[0]}}} {{{prompt}}}'; to leave it out give {self.flag('prompt_column')} {prompt}"
                    )
        parts = dict(sorted(parts.items(), key=lambda item: item[0] != "prompt"))
        return Shape(PAIR if "chosen" in parts else EXCHANGE, parts, shape.extras, shape.fields, shape.alternative)

    def _only_candidate(self, candidates: list[str], key: str) -> str:
        if len(candidates) == 1:
            return candidates[0]
        part = key.removesuffix("_column")
        cause = f"{' and '.join(candidates)} could each be" if candidates else "no filled column is known as"
        raise BadRow(f"{cause} the {part}. Name it with {self.flag(key)}")


def _find_columns(columns: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    return [column_name for name in names if (column_name := find_column(columns, name)) is not None]


def decides_shape(column: str) -> bool:
    """Whether a column of this name can change how a row is recognized."""
    return normalize_name(column) in {*_KNOWN, *_CONTEXTS, *_OTHER_REPLIES}


@lru_cache(maxsize=1024)
def meaning(name: str) -> str | None:
    """Guess what a trainer would use a column for, as a key of _MEANINGS. Returns None for names such as id or date."""
    if name.startswith("gradattr_"):  # added by select
        return None
    if normalize_name(name) in _WHOLE_NAMES:
        return _WHOLE_NAMES[normalize_name(name)]
    return next((kind for kind, known in _MEANINGS.items() if split_words(name).intersection(known.split())), None)


@lru_cache(maxsize=1024)
def split_words(name: str) -> frozenset[str]:
    """Split a name in snake_case or camelCase into lowercase words."""
    return frozenset(word.lower() for word in _WORD.findall(name) + _WORD.findall(name.lower()))


def normalize_name(name: str) -> str:
    return name.strip().casefold()


def is_missing(value: Any) -> bool:
    """Return whether a value is None, or the NaN that pandas writes in its place."""
    return value is None or (isinstance(value, float) and value != value)


def format_list(names: Iterable[str]) -> str:
    """Join at most 12 names with commas, for a message."""
    names = list(names)
    return ", ".join(name[:200] for name in names[:12]) + (", ..." if len(names) > 12 else "") or "none"


def find_column(columns: Iterable[str], name: str) -> str | None:
    """Return the column with this name, ignoring case and surrounding spaces, or None."""
    matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    if len(matches) > 1:
        raise BadRow(f"the columns {format_list(map(repr, matches))} differ only in letter case or spaces. Rename one")
    return matches[0] if matches else None


def named_column(columns: tuple[str, ...], name: str, flag: str) -> str:
    """Return the column that `flag` names. Raises BadRow if the row does not have it."""
    column_name = name if name in columns else find_column(columns, name)
    if column_name is None:
        hint = did_you_mean(name, columns).rstrip("?").replace(" Did you mean", "; the nearest is")
        raise BadRow(f"{flag} names {name!r:.40}, which is missing or null. Columns: {format_list(columns)}{hint}")
    return column_name


def cell_text(value: Any, what: str) -> str:
    """Return a scalar cell as text. Raises BadRow for a list, an object or a null."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if is_missing(value) or isinstance(value, (dict, list, tuple, bytes)):
        raise BadRow(f"{what} must be text, not {value!r:.60}")
    return str(value)


def template_fields(template: str) -> list[str]:
    return [match[1] for match in _FIELD.finditer(template) if match[1]]


def fill_template(template: str, columns: Mapping[str, str], values: Mapping[str, Any]) -> str:
    """Fill in --prompt-template or --response-template.

    str.format will not do: column names may contain dots and colons, and a template must not reach attributes.
    """

    def replace(match: re.Match[str]) -> str:
        if not match[1]:
            return _ESCAPES[match[0]]
        value = values[columns[match[1]]]
        if isinstance(value, (dict, list)):
            return json.dumps(value, ensure_ascii=False, default=str)
        return cell_text(value, match[1])

    return _FIELD.sub(replace, template)
