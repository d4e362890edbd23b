"""All that these tests reach inside gradattr."""

from gradattr.evaluation.lds import rank_correlations
from gradattr.evaluation.outcomes import over_runs
from gradattr.evaluation.results import RATE_BOUNDS

# How often intervals cover shows only over hundreds of experiments. Through `evaluate`, each would train models.
__all__ = ["RATE_BOUNDS", "over_runs", "rank_correlations"]
