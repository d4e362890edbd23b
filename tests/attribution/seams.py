"""Names that tests/ui/seams.py still imports."""

from gradattr.data import RowFlag
from tests.attribution.support import data_record

__all__ = ["RowFlag", "data_record"]


def keep_no_scores(patch):
    """As with more than 64 MB of them."""
    patch.setattr("gradattr.attribution.scores.MAX_KEPT_BYTES", 0)
