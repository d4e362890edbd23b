"""Opens the user's data as `Rows`, and checks the options that say how to read it. Every command starts here."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradattr.config.data import COLUMN_OPTIONS, RowOptions
from gradattr.config.declare import flag
from gradattr.data.formats.discovery import find_sources
from gradattr.data.formats.source import Source
from gradattr.data.rows import Rows
from gradattr.data.shapes.schema import format_list, meaning
from gradattr.data.validation import capture_notes, note
from gradattr.errors import GradattrError, did_you_mean


def open_rows(source: Any, options: RowOptions, *, prefix: str = "", earlier: Mapping[str, Any] | None = None) -> Rows:
    """Find the data and check its first rows, without a tokenizer.

    `prefix` goes before the flags in messages, as in "target_". `earlier` is the data record of a run that is being
    resumed, so that hub data sets are read at the same commits.
    """
    earlier_revision = (earlier or {}).get("row_options", {}).get("data_revision")
    pinned = recorded_revisions(earlier or {}) if options.data_revision in (None, earlier_revision) else {}
    file_options, flag_name = options.file_options or {}, flag(prefix + "file_options")
    unused = dict.fromkeys(file_options)

    def options_for_file(_: int, name: str) -> dict[str, Any] | None:
        patterns = [pattern for pattern in file_options if _matches(name, pattern)]
        if len(patterns) > 1:
            raise GradattrError(f"{flag_name} names {name} twice, as {format_list(patterns)}. Keep one.")
        for pattern in patterns:
            unused.pop(pattern, None)
        return file_options[patterns[0]] if patterns else None

    sources = find_sources(source, options, prefix, pinned, options_for_file)
    if unused:
        pattern = next(iter(unused))
        names = [item.name for item in sources]
        hint = did_you_mean(pattern, map(os.path.basename, names))
        raise GradattrError(f"{flag_name} names {pattern!r:.80}, which is none of {format_list(names)}.{hint}")
    _check_options_have_effect(sources, options, prefix)
    _note_ignored_settings(sources, options, prefix)
    rows = Rows(sources, options, prefix)
    rows.check()
    return rows


def _check_options_have_effect(sources: list[Source], options: RowOptions, prefix: str) -> None:
    file_options, text_rows = flag(prefix + "file_options"), flag(prefix + "text_rows")
    if all(source.options is not None for source in sources):
        for key in COLUMN_OPTIONS:
            if getattr(options, key):
                raise GradattrError(
                    f"{flag(prefix + key)} would have no effect, because {file_options} replaces it for every file. "
                    f"Move it into {file_options}, or remove it."
                )
    overridden = [source for source in sources if "text_rows" in (source.options or {})]
    for source in overridden:
        if source.kind != "text":
            raise GradattrError(
                f"{file_options} gives text_rows for {source.name}, which is not plain text. Remove it."
            )
    if options.text_rows != "line" and sum(source.kind == "text" for source in sources) == len(overridden):
        raise GradattrError(f"{text_rows} would have no effect, because it applies to no .txt file here. Remove it.")


def _note_ignored_settings(sources: list[Source], options: RowOptions, prefix: str) -> None:
    # A partitioned data set keeps a column in the names of its folders, as in label=false.
    keys = {part.partition("=")[0] for item in sources for part in Path(item.name).parts[:-1] if "=" in part}
    if columns := sorted(filter(meaning, keys)):
        note(f"{format_list(columns)} in the names of folders has no effect: every row is learned in full.")
    names = [item.name for item in sources if item.options is not None and not item.options.get("span_column")]
    if options.span_column and names:
        note(f"{flag(prefix + 'span_column')} is not used for files with options of their own: {format_list(names)}.")


def _matches(name: str, pattern: str) -> bool:
    """Return whether a --file-options pattern matches the end of a file's path, or one of its folders."""
    path, expanded = Path(os.path.expanduser(name)), os.path.expanduser(pattern)
    candidates = [Path(os.path.abspath(candidate)) for candidate in (path, *path.parents[:-1])]
    if Path(os.path.abspath(expanded)) in candidates:
        return True
    return bool(Path(expanded).parts) and any(
        candidate.match(expanded) or candidate.match(glob.escape(expanded)) for candidate in candidates
    )


def reopen_rows(source: Any, options: RowOptions, record: Mapping[str, Any]) -> Rows:
    """Open the rows that a store's data record describes, at the recorded commits, without checking their shape.

    Each file gets the options recorded for its position in the list, so files may have been moved or renamed.
    """
    recorded_options = dict(enumerate(item.get("options") for item in record.get("sources", ())))
    return Rows(
        find_sources(source, options, "", recorded_revisions(record), lambda index, _: recorded_options.get(index)),
        options,
        "",
    )


def rows_from_objects(rows: list[dict[str, Any]]) -> Rows:
    """Open rows that gradattr made itself, without printing how they were read."""
    with capture_notes():
        return open_rows(rows, RowOptions())


def recorded_revisions(record: Mapping[str, Any]) -> dict[str, str]:
    """Return the commit of each hub data set in a data record. Early records have none."""
    return {source["name"]: source["revision"] for source in record.get("sources", ()) if source.get("revision")}
