"""All that these tests reach or patch inside gradattr. `patch` is pytest's monkeypatch."""

from gradattr.attribution import scores
from gradattr.attribution.duplicates import DistinctRows
from gradattr.attribution.scores import open_scores
from gradattr.data import RowFlag, RowOptions, open_rows

# Stores that are written without a model need the flags that a collection would give their rows.
# No verb ranks saved scores yet, so only `open_scores` shows that they are read back whole.
__all__ = ["RowFlag", "open_scores"]


def data_record(path):
    """What a collection would record of this file, without the model that it needs."""
    rows = open_rows(str(path), RowOptions())
    return {"sources": rows.sources, "original_rows": len(list(rows)), "fingerprint": rows.fingerprint()}


def limit_blocks(patch, size):
    """Only stores of tens of megabytes are otherwise read in several blocks."""
    patch.setattr("gradattr.store.shard.BLOCK_BYTES", size)


def keep_no_scores(patch):
    """As with more than 64 MB of them."""
    patch.setattr(scores, "MAX_KEPT_BYTES", 0)


def shorten_queues(patch):
    """As with millions of scores, where --quota goes over them several times."""
    patch.setattr("gradattr.attribution.turns.QUEUED_ROWS", 0)


def watch_copies(patch):
    """A list that gains, for each --dedupe, the taken row that each row copies, or -1. No verb lists those yet."""
    found = []

    def watched(*arguments):
        distinct = DistinctRows(*arguments)
        found.append(distinct.copy_of)
        return distinct

    patch.setattr("gradattr.attribution.duplicates.DistinctRows", watched)
    return found


def find_no_templates(patch):
    """So that --dedupe compares whole rows, which gives its index the most work."""
    patch.setattr("gradattr.attribution.shared_text.TEMPLATE_ROWS", 2**20)


def hold_few_candidates(monkeypatch, size):
    monkeypatch.setattr("gradattr.workflows.audit.neighbors.HELD_BYTES", size)
