"""gradattr evaluate"""

import os
from typing import Any

from gradattr.errors import GradattrError, did_you_mean
from gradattr.evaluation.results import Evaluation, ProjectionAccuracy
from gradattr.options.declare import declared, flag, parse
from gradattr.options.judging import JudgeOptions, SamplingOptions
from gradattr.options.model import ModelOptions
from gradattr.options.recipes import with_recipe
from gradattr.options.train import EvaluateOptions
from gradattr.verbs.inputs import command

_MEASURES = ("lds", "selection", "removal", "projection")
_ONLY_PROJECTION = {"store", "sample"}
_ONLY_LDS = {"drop_fraction", "zero_weight", "repeats"}
_NOT_LDS = {"count", *(item.key for kind in (SamplingOptions, JudgeOptions) for item in declared(kind))}
_ALSO_PROJECTION = {"config", "data", "seed", *(item.key for item in declared(ModelOptions))}


@command(EvaluateOptions)
def evaluate(measure: str, **options: Any) -> Evaluation | ProjectionAccuracy:
    """Measure `lds`, `selection`, `removal` or `projection`. Print the result for a report, or read its `estimates`."""
    if not isinstance(measure, str) or measure not in _MEASURES:
        raise GradattrError(
            f"MEASURE must be lds, selection, removal or projection, not {measure!r:.80}."
            f"{did_you_mean(str(measure), _MEASURES)}"
        )
    given = with_recipe(EvaluateOptions, options)
    chosen = parse(EvaluateOptions, given)
    projection = measure == "projection"
    unused = given.keys() - _ONLY_PROJECTION - _ALSO_PROJECTION if projection else given.keys() & _ONLY_PROJECTION
    if measure != "lds":
        unused |= given.keys() & _ONLY_LDS
    if measure != "selection":
        unused |= given.keys() & {"quota"}
    if measure != "removal":
        unused |= given.keys() & {"other"}
    if measure == "lds":
        unused |= given.keys() & _NOT_LDS
    if unused:
        raise GradattrError(f"{flag(min(unused))} is of no use to evaluate {measure}. Drop it.")
    if (needed := "store" if projection else "out") not in given:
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
        from gradattr.evaluation.removal import measure_removal

        return measure_removal(chosen, set(given))
    from gradattr.evaluation.projection import measure_projection

    return measure_projection(chosen, given)
