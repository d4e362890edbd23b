"""How each metric is named, explained and formatted wherever scores are shown."""

from typing import NamedTuple


class MetricLabels(NamedTuple):
    """The text that listings, notebook tables and reports use for one metric."""

    title: str
    meaning: str  # completes the sentence "Higher means that ..."
    number_format: str
    listing_headings: tuple[str, str] = ("highest", "lowest")  # of the two ends of a ranking, in a terminal
    # And in HTML. They are not "proponents" and "opponents", because the lowest scores may still be positive.
    table_headings: tuple[str, str] = ("Highest", "Lowest")


_HELPS_TARGET = "training on the row lowers the target's loss more"
_SIMILARITY = ("most similar", "least similar")

_LABELS = {
    "cosine": MetricLabels("Cosine scores", _HELPS_TARGET, "+.4f", _SIMILARITY),
    "dot": MetricLabels("Dot scores", _HELPS_TARGET, "+.3e", _SIMILARITY),
    "influence": MetricLabels("Influence scores", _HELPS_TARGET, "+.3e"),
    "unroll": MetricLabels(
        "Unrolled scores", "masking the row in this run would raise the target's objective more", "+.3e"
    ),
    "unroll-damped": MetricLabels(
        "Damped unrolled scores",
        "masking the row in this run would raise the target's objective more. Training was unstable, so a score does "
        "not predict by how much",
        "+.3e",
    ),
    "unroll-whole-run": MetricLabels(
        "Unrolled scores", "the row did more to lower the target's objective over the course of the run", "+.3e"
    ),
    "self-influence": MetricLabels(
        "Self-influence scores", "the row is more unusual", "+.3e", table_headings=("Most unusual", "Least unusual")
    ),
    "bm25": MetricLabels("BM25 scores", "the row shares more and rarer words with the target", "+.4f", _SIMILARITY),
    "loss": MetricLabels("Losses", "the model predicts the row worse", "+.4f"),
    "audit": MetricLabels("Audit scores", "the row's loss is further above its neighbours'", "+.4f"),
}
_UNKNOWN = MetricLabels("Scores", "the file's number is higher", "+.3e")


def metric_labels(metric: str) -> MetricLabels:
    """Return a metric's labels. Scores from another tool have the metric "unknown", and get neutral ones."""
    return _LABELS.get(metric, _UNKNOWN)
