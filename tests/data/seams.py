"""All that these tests reach beyond what gradattr.data exports."""

from gradattr.data import cells, compression, examples, json_files, tokenization

# No one column takes every kind of value.
parse_cell = cells.parse_cell


def lower_unpacking_limits(monkeypatch, size, lines):
    """Reaching the real ones takes seconds."""
    monkeypatch.setattr(compression, "FREE_BYTES", size)
    monkeypatch.setattr(compression, "FREE_LINES", lines)


def set_longest_json_row(monkeypatch, characters):
    """Only a large file would otherwise take several reads."""
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", characters)


def set_group_rows(monkeypatch, rows):
    """Many groups would otherwise take thousands of rows."""
    monkeypatch.setattr(tokenization, "_GROUP_ROWS", rows)


def start_workers_at_once(monkeypatch):
    """They otherwise start only after seconds of work."""
    monkeypatch.setattr(tokenization, "_SECONDS_ALONE", 0)


def before_each_write(monkeypatch, action):
    """Calls `action(rows written so far)`. Nothing public shows how far tokenizing has come."""
    append = examples.TokenFile.append

    def watched(self, *arguments, **place):
        action(len(self))
        append(self, *arguments, **place)

    monkeypatch.setattr(examples.TokenFile, "append", watched)
