"""The list of measures that `gradattr evaluate` offers, and the function that starts the chosen one.

Each measure is imported only when it is chosen, so that a wrong option is reported without waiting for torch.
"""

import os
from typing import Any

from gradattr.config.declare import flag, parse
from gradattr.config.train import EvaluateOptions
from gradattr.errors import GradattrError, did_you_mean
from gradattr.evaluation.results import Evaluation, ProjectionAccuracy

# Each measure, with the option that it cannot do without.
_MEASURES = {"lds": "out", "selection": "out", "removal": "out", "compare": "fixed", "projection": "store"}


def run_measure(measure: str, keywords: dict[str, Any]) -> Evaluation | ProjectionAccuracy:
    """Run one measure. `keywords` holds only the options that the user set."""
    if not isinstance(measure, str) or measure not in _MEASURES:
        hint = did_you_mean(str(measure), _MEASURES)
        raise GradattrError(f"MEASURE must be one of {', '.join(_MEASURES)}, not {measure!r:.80}.{hint}")
    options = parse(EvaluateOptions, keywords)
    if _MEASURES[measure] not in keywords:
        raise GradattrError(f"evaluate {measure} needs {flag(_MEASURES[measure])}.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise GradattrError("evaluate runs in one process. Start it without torchrun.")

    if measure == "lds":
        from gradattr.evaluation.lds import measure_lds

        return measure_lds(options, set(keywords))
    if measure == "selection":
        from gradattr.evaluation.selection import measure_selections

        return measure_selections(options, set(keywords))
    if measure == "removal":
        return _retrain_or_replay(options, keywords)
    if measure == "compare":
        from gradattr.evaluation.comparison import compare_models

        return compare_models(options)
    from gradattr.evaluation.projection import measure_projection

    return measure_projection(options, keywords)


def _retrain_or_replay(options: EvaluateOptions, keywords: dict[str, Any]) -> Evaluation:
    options.check_required_inputs("removal")
    _check_what_to_remove(options)
    from gradattr.evaluation.known_settings import with_known_settings
    from gradattr.evaluation.removal import measure_removal

    if not options.follow:
        keywords = with_known_settings(options, keywords)  # this may find a recorded run, and set `follow`
        options = parse(EvaluateOptions, keywords)
    if not options.follow:
        return measure_removal(options, set(keywords))
    from gradattr.evaluation.replayed_removal import measure_replayed_removal

    return measure_replayed_removal(options)


def _check_what_to_remove(options: EvaluateOptions) -> None:
    """Check that --count and --follow fit the kinds of file in --scores."""
    from gradattr.attribution.token_scores import is_token_file
    from gradattr.evaluation.methods import is_masked_data, name_methods

    methods, has_amount = name_methods(options.scores), bool(options.count or options.fraction)
    for name, item in methods.items():
        if not options.follow and (is_token_file(item) or is_masked_data(item)):
            raise GradattrError(
                f"{name} masks tokens, which only a replay can check. Name the recorded run with --follow, or train "
                "on the masked data yourself and use `gradattr evaluate compare`."
            )
    needs_amount = not all(map(is_masked_data, methods.values()))
    if needs_amount and not has_amount:
        raise GradattrError("evaluate removal needs --count or --fraction, to say how many rows or tokens to remove.")
    if has_amount and not needs_amount:
        given = flag("count" if options.count else "fraction")
        raise GradattrError(f"--scores names masked data, which already says what to mask. Remove {given}.")
