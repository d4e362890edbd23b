"""The one loop that turns Rows into Examples, and the worker processes that share its work on large sets.

Rows are read ahead, a group at a time. Whichever process tokenizes a row, its notes, its fault and its tokens come out
in the order of the rows.
"""

import dataclasses
import gc
import json
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import xxhash
from tqdm import tqdm

from gradattr.config.data import TokenOptions
from gradattr.data.chat_templates import resolve_chat_format
from gradattr.data.content import IGNORED, PREVIEW_CHARACTERS, Content, Tokens, read_content, read_weight
from gradattr.data.examples import Examples, TokenFile, serialize
from gradattr.data.fingerprints import RowsDigest, tokenizer_fingerprint
from gradattr.data.flags import RowFlag
from gradattr.data.labels import RowTokenizer, TextTokenizer, TokenizedRow
from gradattr.data.remarks import RemarkCounter
from gradattr.data.rows import Row, Rows
from gradattr.data.schema import IDS, PAIR, TEXT, format_list
from gradattr.data.validation import BadRow, Notes, Remark, capture_notes
from gradattr.errors import GradattrError
from gradattr.utils import console

_GROUP_ROWS = 256
_GROUP_CHARACTERS = 1_000_000
_FAULTS_SHOWN = 5
_NOTHING = Tokens(np.empty(0, np.int64), np.empty(0, np.int64))

# A worker takes a second or more to start, so there are none until this much time has gone into text.
_SECONDS_ALONE = 2.0
# The one process that reads the rows keeps no more than about so many busy.
_MOST_WORKERS = 8
_GROUPS_A_WORKER = 2

_worker_tokenizer: RowTokenizer  # set in each worker


class _ParsedRow(NamedTuple):
    """A row with what it says, or with its fault."""

    row: Row
    notes: Notes
    contents: list[Content]
    fault: BadRow | None
    weight: float


def tokenize(rows: Rows, tokenizer: Any, options: TokenOptions, *, vocabulary: int, context: int | None) -> Examples:
    """`vocabulary` is the embedding's size and `context` the model's. Token ids need no tokenizer."""
    options = _resolved(rows, options, context)
    chunked = bool(rows.options.chunk_length)
    text_tokenizer = None if tokenizer is None else TextTokenizer(tokenizer, options, rows.flag, chunked)
    row_tokenizer = RowTokenizer(text_tokenizer, options, rows.options.chunk_length, vocabulary)
    parser = _RowParser(rows)
    with ExitStack() as on_failure:
        token_file = on_failure.enter_context(closing(TokenFile()))
        with closing(_Workers(row_tokenizer)) as workers:
            _write_rows(rows, workers.map(parser.groups()), token_file)
        parser.finish()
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
        raise GradattrError(
            f"The labels in {format_list(source['name'] for source in rows.sources)} are already shifted: each is the next "
            "token. They would be shifted again, so give each label at the same position as its token in input_ids."
        )
    _note_totals(rows, options, examples)
    return examples


def _write_rows(rows: Rows, results: Iterable[tuple[_ParsedRow, TokenizedRow]], token_file: TokenFile) -> None:
    said: set[str] = set()
    bad_rows, counter = 0, RemarkCounter()
    with tqdm(results, desc="Tokenizing", unit=" rows", delay=2, leave=False, disable=None) as progress:
        for origin, (parsed, result) in enumerate(progress):
            row, chunks, fault = parsed.row, result.chunks, result.fault
            for message in parsed.notes:
                if isinstance(message, str):
                    console.note(message)
            if not fault and (remarks := [item for item in parsed.notes + result.notes if isinstance(item, Remark)]):
                counter.add(remarks, rows.place(row))
            for message in result.notes:
                if isinstance(message, str) and message not in said:  # each process says it once
                    said.add(message)
                    console.note(message)
            if isinstance(fault, GradattrError):
                raise fault
            if fault:
                if not rows.options.keep_bad_rows:
                    remedy = f" To keep such rows as flagged empty ones, give {rows.flag('keep_bad_rows')}."
                    raise rows.refusal(row, fault, remedy)
                bad_rows += 1
                if bad_rows <= _FAULTS_SHOWN:
                    console.note(str(rows.refusal(row, fault)))
                chunks = [serialize([_NOTHING], RowFlag.BAD_INPUT, f"Bad row: {fault}"[:PREVIEW_CHARACTERS])]
            for chunk in chunks:
                token_file.append(chunk, source=row.source, line=row.line, origin=origin, weight=parsed.weight)
    for message in counter.notes():
        console.note(message)


def _note_totals(rows: Rows, options: TokenOptions, examples: Examples) -> None:
    # These are not refused, because targets inherit them, from this command or later from the store or checkpoint.
    honored = {IDS: ("assistant",), TEXT: ("assistant", "all"), PAIR: ("assistant", "completion")}
    kinds = dict.fromkeys(shape.kind for shape in rows.shapes)
    for kind in kinds:
        if kind in honored and options.loss_on not in honored[kind]:
            console.note(f"{rows.flag('loss_on')} {options.loss_on} does not change rows that are read as {kind}.")
    if options.chat_format != "auto" and kinds.keys() <= {IDS, TEXT}:
        console.note(f"{rows.flag('chat_format')} does not change these rows, since none is a conversation.")
    if cut := examples.count(RowFlag.TRUNCATED):
        console.note(
            f"{console.format_count(cut, 'row')} cut to {options.max_length:,} tokens ({rows.flag('max_length')})."
        )
    if empty := examples.count(RowFlag.NO_LABELS):
        first = int(np.argmax(examples.flags & int(RowFlag.NO_LABELS)))
        place = rows.place(Row({}, int(examples.source[first]), int(examples.line[first])))
        console.note(
            f"{console.format_count(empty, 'row')} with no token that carries a loss, kept empty (first: {place})."
        )
    if bad := examples.count(RowFlag.BAD_INPUT):
        console.note(f"{console.format_count(bad, 'bad row')} kept empty.")


def _looks_shifted(examples: Examples) -> bool:
    """By the row with the most labels. Those made from text are never shifted."""
    if not len(examples):
        return False
    ids, labels, _ = examples.sequences(int(examples.labelled.argmax()))[0]
    places = np.flatnonzero(labels[:-1] != IGNORED)
    return bool((labels[places] == ids[places + 1]).all() and (labels[places] != ids[places]).sum() > 1)


def _resolved(rows: Rows, options: TokenOptions, context: int | None) -> TokenOptions:
    longest = options.max_length or context
    if context and longest and longest > context:
        console.note(f"{rows.flag('max_length')} {longest:,} is beyond the model's context, so {context:,} is used.")
        longest = context
    if longest and (rows.options.chunk_length or 0) > longest:
        raise GradattrError(f"{rows.flag('chunk_length')} must be at most {longest:,}, the longest row allowed.")
    return dataclasses.replace(options, max_length=longest, chat_format=resolve_chat_format(options.chat_format))


class _RowParser:
    """Reads what each row says, and hashes the rows on the way."""

    def __init__(self, rows: Rows) -> None:
        self.fingerprint, self.digest, self.count = xxhash.xxh3_128(), RowsDigest(), 0
        self._rows = rows
        self._last_notes: Notes = []
        self._read_error: Exception | None = None

    def groups(self) -> Iterator[list[_ParsedRow]]:
        rows, group, size = iter(self._rows), [], 0
        while True:
            with capture_notes() as notes:
                try:
                    row = next(rows, None)
                except Exception as error:
                    row, self._read_error = None, error
                if row is None:
                    self._last_notes = notes
                    break
                content, contents, fault, weight = b"{}", [], None, 1.0
                try:
                    content = row.content()
                    weight = read_weight(row.values, shape := self._rows.shape(row))
                    contents = read_content(row.values, shape, row.options or self._rows.options)
                except BadRow as error:
                    fault = error
            self.fingerprint.update(content)
            self.digest.update(row)
            self.count += 1
            group.append(_ParsedRow(row, notes, contents, fault, weight))
            size += len(content)
            if len(group) == _GROUP_ROWS or size >= _GROUP_CHARACTERS:
                yield group
                group, size = [], 0
        yield group

    def finish(self) -> None:
        """Say what came after the last row. It waits until now, since a fault in an earlier row comes first."""
        for message in self._last_notes:
            console.note(str(message))
        if self._read_error:
            raise self._read_error


def _worker_count() -> int:
    """This rank's share of the cores that affinity and the container allow."""
    import loky

    if multiprocessing.current_process().daemon:  # which may have no children
        return 0
    return min(loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), _MOST_WORKERS)


class _Workers:
    """This process goes on tokenizing while they start, and takes over again if they fail.

    loky starts fresh interpreters and does not import the caller's script, so threads, CUDA, notebooks and a missing
    `__main__` guard are all safe.
    """

    def __init__(self, row_tokenizer: RowTokenizer) -> None:
        self._row_tokenizer = row_tokenizer
        self._seconds = 0.0
        self._count: int | None = None  # until it is time to start them
        self._pool: Any = None
        self._froze = False
        # A group that both a worker and this process tokenize. Workers get no other until the two agree.
        self._self_check: tuple[Future[list[TokenizedRow]], list[TokenizedRow]] | None = None

    def map(self, groups: Iterable[list[_ParsedRow]]) -> Iterator[tuple[_ParsedRow, TokenizedRow]]:
        """Each row with its result, in order."""
        waiting: deque[tuple[list[_ParsedRow], Future[list[TokenizedRow]] | None]] = deque()
        for group in groups:
            waiting.append((group, self._submit(_contents(group))))
            while waiting and (waiting[0][1] is None or len(waiting) > _GROUPS_A_WORKER * (self._count or 0)):
                yield from self._paired(*waiting.popleft())
        self._count = self._count or 0  # too late to start any
        while waiting:
            yield from self._paired(*waiting.popleft())

    def close(self) -> None:
        if self._froze:
            gc.unfreeze()
        self._stop()

    def _stop(self) -> None:
        if self._pool is not None:
            pool, self._pool = self._pool, None
            pool.shutdown(kill_workers=True)

    def _submit(self, contents: list[list[Content]]) -> Future[list[TokenizedRow]] | None:
        if self._pool is None or not _has_text(contents):
            return None
        try:
            if self._self_check:
                future, expected = self._self_check
                if not future.done():
                    return None
                # A tokenizer whose class was patched in this process is another one there.
                if [row.chunks for row in future.result()] != [row.chunks for row in expected]:
                    raise ValueError("a copy of the tokenizer gives other tokens")
                self._self_check = None
            return self._pool.submit(_tokenize_in_worker, contents)
        except Exception as error:
            self._give_up(error)
        return None

    def _paired(
        self, group: list[_ParsedRow], future: Future[list[TokenizedRow]] | None
    ) -> Iterator[tuple[_ParsedRow, TokenizedRow]]:
        results = iter(self._results(_contents(group), future))
        for parsed in group:
            yield parsed, TokenizedRow([], [], parsed.fault) if parsed.fault else next(results)

    def _results(self, contents: list[list[Content]], future: Future[list[TokenizedRow]] | None) -> list[TokenizedRow]:
        if future is not None and self._pool is not None:
            try:
                return future.result()
            except Exception as error:  # if the rows are the cause, it is raised again below
                self._give_up(error)
        began = time.monotonic()
        results = self._row_tokenizer(contents)
        if self._count is None and _has_text(contents):
            self._seconds += time.monotonic() - began
            if self._seconds >= _SECONDS_ALONE:
                self._start(contents, results)
        return results

    def _start(self, contents: list[list[Content]], expected: list[TokenizedRow]) -> None:
        import cloudpickle
        import loky

        # Rows in flight set off full collections, and walking all that is imported would take a sixth of the time.
        self._froze = not gc.get_freeze_count()
        if self._froze:
            gc.freeze()
        self._count = _worker_count()
        if self._count < 2:
            return
        try:
            # As bytes, or each start would wait for a worker's imports.
            pickled = cloudpickle.dumps(self._row_tokenizer)
            one_thread = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self._pool = loky.ProcessPoolExecutor(
                self._count,
                context=loky.backend.get_context("loky"),
                initializer=_start_worker,
                initargs=(pickled, os.getpid()),
                env=one_thread,
            )
            self._self_check = self._pool.submit(_tokenize_in_worker, contents), expected
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        cause = " ".join(str(error).split())[:200]
        console.note(f"Tokenizing goes on in one process, since others cannot share it: {cause}")
        self._stop()


def _contents(group: list[_ParsedRow]) -> list[list[Content]]:
    return [parsed.contents for parsed in group if not parsed.fault]


def _has_text(contents: list[list[Content]]) -> bool:
    """Token ids cost less to check than to send."""
    return not all(isinstance(sides[0], Tokens) for sides in contents)


def _start_worker(pickled: bytes, parent: int) -> None:
    global _worker_tokenizer
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends its workers
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _worker_tokenizer = pickle.loads(pickled)
    gc.freeze()


def _end_with(parent: int) -> None:
    """A parent that is killed cannot end its workers."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _tokenize_in_worker(contents: list[list[Content]]) -> list[TokenizedRow]:
    return _worker_tokenizer(contents)
