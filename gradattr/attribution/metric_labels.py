"""How each metric is named, explained and formatted wherever scores are shown."""

from typing import NamedTuple


class MetricLabels(NamedTuple):
    """The text that listings, notebook tables and reports use for one metric."""

    title: str
    meaning: str  # completes the sentence "Higher means that ..."
    number_format: str
    listing_headings: tuple[str, str] = ("highest", "lowest")  # of the two ends of a ranking, in a terminal
    table_headings: tuple[str, str] = ("Highest", "Lowest")  # and in HTML


_HELPS_TARGET = "training on the row lowers the target's loss more"
_SIMILARITY = ("most similar", "least similar")
_PROPONENTS = ("Proponents", "Opponents")

_LABELS = {
    "cosine": MetricLabels("Cosine scores", _HELPS_TARGET, "+.4f", _SIMILARITY, _PROPONENTS),
    "dot": MetricLabels("Dot scores", _HELPS_TARGET, "+.3e", _SIMILARITY, _PROPONENTS),
    "influence": MetricLabels("Influence scores", _HELPS_TARGET, "+.3e", table_headings=_PROPONENTS),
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
