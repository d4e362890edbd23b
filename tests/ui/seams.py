"""All that these tests reach or patch inside gradattr. `patch` is pytest's monkeypatch."""

from gradattr.attribution import comparison, scores
from tests.attribution.seams import RowFlag, data_record, keep_no_scores

__all__ = ["RowFlag", "data_record", "keep_no_scores"]


def limit_fetched_columns(patch, size):
    """Only more than 256 MB of them are otherwise fetched in several passes."""
    patch.setattr(scores, "MAX_FETCHED_BYTES", size)


def forbid_scoring_again(patch):
    """Deleting the store would also take the rows' texts, which lie in the same files."""
    patch.delattr(comparison, "read_block")
