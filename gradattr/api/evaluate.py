"""gradattr evaluate"""

import os
from typing import Any

from typing_extensions import Unpack

from gradattr.api.inputs import command
from gradattr.config.declare import flag, parse
from gradattr.config.keywords import EvaluateKeywords
from gradattr.config.recipes import with_recipe
from gradattr.config.train import EvaluateOptions
from gradattr.errors import GradattrError, did_you_mean
from gradattr.evaluation.results import Evaluation, ProjectionAccuracy

_MEASURES = ("lds", "selection", "removal", "compare", "projection")


@command(EvaluateOptions)
def evaluate(measure: str, **options: Unpack[EvaluateKeywords]) -> Evaluation | ProjectionAccuracy:
    """Measure `lds`, `selection`, `removal`, `compare` or `projection`. Print the result, or read its `estimates`."""
    if not isinstance(measure, str) or measure not in _MEASURES:
        raise GradattrError(
            f"MEASURE must be lds, selection, removal, compare or projection, not {measure!r:.80}."
            f"{did_you_mean(str(measure), _MEASURES)}"
        )
    given = with_recipe(EvaluateOptions, options)
    chosen = parse(EvaluateOptions, given)
    needed = {"projection": "store", "compare": "fixed"}.get(measure, "out")
    if needed not in given:
        raise GradattrError(f"evaluate {measure} needs {flag(needed)}.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise GradattrError("evaluate runs in one process. Start it without torchrun.")

    # Imported late, so that a wrong option is refused without waiting for torch.
    if measure == "lds":
        from gradattr.evaluation.lds import measure_lds

        return measure_lds(chosen, set(given))
    if measure == "selection":
        from gradattr.evaluation.selection import measure_selections

        return measure_selections(chosen, set(given))
    if measure == "removal":
        return _removal(chosen, given)
    if measure == "compare":
        from gradattr.evaluation.comparison import compare_models

        return compare_models(chosen)
    from gradattr.evaluation.projection import measure_projection

    return measure_projection(chosen, given)


def _removal(options: EvaluateOptions, given: dict[str, Any]) -> Evaluation:
    options.require_sets("removal")
    from gradattr.evaluation.known_settings import with_known_settings
    from gradattr.evaluation.removal import measure_removal

    if not options.follow:
        given = with_known_settings(options, given)
        options = parse(EvaluateOptions, given)
    if not options.follow:
        return measure_removal(options, set(given))
    from gradattr.evaluation.replayed_removal import measure_replayed_removal

    return measure_replayed_removal(options)
