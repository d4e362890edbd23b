"""The main loop that turns Rows into Examples.

It parses rows a group at a time, has workers.py tokenize each group, and writes the tokens to a temporary file in row
order, whichever process did the work.
"""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import xxhash

from gradattr.config.data import TokenOptions
from gradattr.data.chat.templates import resolve_chat_format
from gradattr.data.examples import Examples, TokenFile, serialize
from gradattr.data.fingerprints import RowsDigest, tokenizer_fingerprint
from gradattr.data.flags import RowFlag
from gradattr.data.rows import Row, Rows
from gradattr.data.shapes.content import PREVIEW_CHARACTERS, Tokens, read_content, read_weight
from gradattr.data.shapes.schema import IDS, PAIR, TEXT, format_list
from gradattr.data.shapes.token_ids import IGNORED
from gradattr.data.shapes.unused_columns import NoteCounter
from gradattr.data.tokens.labels import TextTokenizer
from gradattr.data.tokens.row_tokenizer import RowTokenizer, TokenizedRow
from gradattr.data.tokens.workers import ParsedRow, WorkerPool
from gradattr.data.validation import BadRow, capture_notes
from gradattr.errors import GradattrError
from gradattr.utils import console

GROUP_ROWS = 256
_GROUP_CHARACTERS = 1_000_000
_FAULTS_SHOWN = 5
_NO_TOKENS = Tokens(np.empty(0, np.int64), np.empty(0, np.int64))


def tokenize(rows: Rows, tokenizer: Any, options: TokenOptions, *, vocabulary: int, context: int | None) -> Examples:
    """Tokenize every row. The caller must close the result, which owns a temporary file.

    `vocabulary` is the size of the model's embedding and `context` its maximum length. `tokenizer` may be None if all
    rows are token ids.
    """
    options = _resolve_options(rows, options, context)
    chunked = bool(rows.options.chunk_length)
    text_tokenizer = None if tokenizer is None else TextTokenizer(tokenizer, options, rows.flag, chunked)
    row_tokenizer = RowTokenizer(text_tokenizer, options, rows.options.chunk_length, vocabulary)
    parser = _RowParser(rows)
    with ExitStack() as on_failure:
        token_file = on_failure.enter_context(closing(TokenFile()))
        with closing(WorkerPool(row_tokenizer)) as workers:
            _write_rows(rows, workers.map(parser.groups()), token_file)
        on_failure.pop_all()
    record = {
        "sources": rows.sources,
        "rows": len(token_file),
        "original_rows": parser.count,
        "shapes": [{"shape": shape.kind, "columns": shape.used} for shape in rows.shapes],
        "row_options": json.loads(json.dumps(dataclasses.asdict(rows.options))),
        "token_options": dataclasses.asdict(options),
        "fingerprint": parser.fingerprint.hexdigest(),
        "tokenizer": tokenizer_fingerprint(tokenizer),
    }
    examples = Examples(token_file, tokenizer, record, parser.digest.result())
    if _looks_shifted(examples):
        examples.close()
        names = format_list(source["name"] for source in rows.sources)
        raise GradattrError(
            f"The labels in {names} are already shifted: each is the next token. They would be shifted again, "
            "so give each label at the same position as its token in input_ids."
        )
    _note_totals(rows, options, examples)
    return examples


def _write_rows(rows: Rows, results: Iterable[tuple[ParsedRow, TokenizedRow]], token_file: TokenFile) -> None:
    """Append each row's tokens to the file and print its notes. A bad row raises an error unless it is to be kept."""
    bad_rows, counter = 0, NoteCounter()
    with console.progress("Tokenizing", results) as progress:
        for origin, (parsed, result) in enumerate(progress):
            row, chunks, fault = parsed.row, result.chunks, parsed.fault or result.fault
            if isinstance(fault, GradattrError):
                raise fault
            if fault:
                if not rows.options.keep_bad_rows:
                    remedy = f" To keep such rows as flagged empty ones, give {rows.flag('keep_bad_rows')}."
                    raise rows.refusal(row, fault, remedy)
                bad_rows += 1
                if bad_rows <= _FAULTS_SHOWN:
                    console.note(str(rows.refusal(row, fault)))
                chunks = [serialize([_NO_TOKENS], RowFlag.BAD_INPUT, f"Bad row: {fault}"[:PREVIEW_CHARACTERS])]
            elif notes := parsed.notes + result.notes:
                counter.add(notes, rows.place(row))
            for chunk in chunks:
                token_file.append(chunk, source=row.source, line=row.line, origin=origin, weight=parsed.weight)
    for message in counter.notes():
        console.note(message)


def _note_totals(rows: Rows, options: TokenOptions, examples: Examples) -> None:
    # These are not refused, because targets inherit them, from this command or later from the store or checkpoint.
    effective_loss_on = {IDS: ("assistant",), TEXT: ("assistant", "all"), PAIR: ("assistant", "completion")}
    kinds = dict.fromkeys(shape.kind for shape in rows.shapes)
    for kind in kinds:
        if kind in effective_loss_on and options.loss_on not in effective_loss_on[kind]:
            console.note(f"{rows.flag('loss_on')} {options.loss_on} does not change rows that are read as {kind}.")
    if options.chat_format != "auto" and kinds.keys() <= {IDS, TEXT}:
        console.note(f"{rows.flag('chat_format')} does not change these rows, since none is a conversation.")
    if cut := examples.count(RowFlag.TRUNCATED):
        console.note(
            f"{console.format_count(cut, 'row')} cut to {options.max_length:,} tokens ({rows.flag('max_length')})."
        )
    if empty := examples.count(RowFlag.NO_LABELS):
        first = int(np.argmax(examples.flags & int(RowFlag.NO_LABELS)))
        location = rows.place(Row({}, int(examples.source[first]), int(examples.line[first])))
        console.note(
            f"{console.format_count(empty, 'row')} with no token that carries a loss, kept empty (first: {location})."
        )
    if bad := examples.count(RowFlag.BAD_INPUT):
        console.note(f"{console.format_count(bad, 'bad row')} kept empty.")


def _looks_shifted(examples: Examples) -> bool:
    """Return whether the labels are already the next tokens, judging by the row with the most labels."""
    if not len(examples):
        return False
    ids, labels, _ = examples.sequences(int(examples.labelled.argmax()))[0]
    positions = np.flatnonzero(labels[:-1] != IGNORED)
    return bool((labels[positions] == ids[positions + 1]).all() and (labels[positions] != ids[positions]).sum() > 1)


def _resolve_options(rows: Rows, options: TokenOptions, context: int | None) -> TokenOptions:
    """Limit --max-length to the model's context, and load the chat template if it is a file."""
    max_length = options.max_length or context
    if context and max_length and max_length > context:
        console.note(f"{rows.flag('max_length')} {max_length:,} is beyond the model's context, so {context:,} is used.")
        max_length = context
    if max_length and (rows.options.chunk_length or 0) > max_length:
        raise GradattrError(f"{rows.flag('chunk_length')} must be at most {max_length:,}, the longest row allowed.")
    return dataclasses.replace(options, max_length=max_length, chat_format=resolve_chat_format(options.chat_format))


class _RowParser:
    """Reads the content of each row, and hashes the rows as it goes."""

    def __init__(self, rows: Rows) -> None:
        self.fingerprint, self.digest, self.count = xxhash.xxh3_128(), RowsDigest(), 0
        self._rows = rows

    def groups(self) -> Iterator[list[ParsedRow]]:
        group, size = [], 0
        for row in self._rows:
            content = b"{}"
            try:
                content = row.content()
                shape = self._rows.shape(row)
                with capture_notes() as notes:
                    contents = read_content(row.values, shape, row.options or self._rows.options)
                group.append(ParsedRow(row, notes, contents, read_weight(row.values, shape)))
            except BadRow as fault:
                group.append(ParsedRow(row, [], [], fault=fault))
            self.fingerprint.update(content)
            self.digest.update(row)
            self.count += 1
            size += len(content)
            if len(group) == GROUP_ROWS or size >= _GROUP_CHARACTERS:
                yield group
                group, size = [], 0
        yield group
