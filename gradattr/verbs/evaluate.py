"""gradattr evaluate"""

from typing import Any

from gradattr.evaluation.lds import measure_lds
from gradattr.options.declare import parse
from gradattr.options.evaluate import EvaluateOptions
from gradattr.options.recipes import with_recipe
from gradattr.options.verb import takes


@takes(EvaluateOptions)
def evaluate(measure: str, **options: Any) -> Any:
    """Retrain on subsets."""
    given = with_recipe(EvaluateOptions, options)
    return measure_lds(parse(EvaluateOptions, given), set(given))
