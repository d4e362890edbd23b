from typing import Any

from gradattr.options.declare import parse
from gradattr.options.score import ScoreOptions
from gradattr.options.verb import takes
from gradattr.scoring.comparison import Comparison
from gradattr.scoring.inputs import open_inputs
from gradattr.scoring.scores import Scores, compute_scores
from gradattr.store.reader import as_path


@takes(ScoreOptions)
def score(train: Any, *targets: Any, **options: Any) -> Scores:
    """Score training rows against targets. Each is a path, a store or an array of [rows, dimensions].

    Print the result to read the rankings; `np.asarray` of it gives every score.
    """
    chosen = parse(ScoreOptions, options)
    inputs = open_inputs(train, targets, chosen.proj_dim)
    comparison = Comparison(inputs, chosen.metric, chosen.aggregate, chosen.weights)
    return compute_scores(comparison, chosen.top_k, as_path(chosen.out) if chosen.out else None, chosen.overwrite)
