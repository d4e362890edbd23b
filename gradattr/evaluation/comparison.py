"""`evaluate compare`: measures a model from before a fix and one from after it, without training anything."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.train import EvaluateOptions
from gradattr.errors import GradattrError
from gradattr.evaluation.measuring import Measurer, has_loss
from gradattr.evaluation.methods import reported_targets
from gradattr.evaluation.outcomes import behaviour_result, other_losses
from gradattr.evaluation.results import Evaluation
from gradattr.models import load_model, load_tokenizer, resolve_names
from gradattr.models.load import with_default_dtype


def compare_models(options: EvaluateOptions) -> Evaluation:
    """Measure --model and --fixed on the same rows and prompts, and report the paired differences."""
    options.check_required_inputs("compare")
    before = with_default_dtype(resolve_names(options.loading))
    after = resolve_names(
        replace(options.loading, model=options.fixed, adapter=None, revision=None, dtype=before.dtype)
    )
    tokenizer, fixed_tokenizer = ModelTokenizer(before), load_tokenizer(after)
    if tokenizer.tokenizer and fixed_tokenizer and tokenizer.tokenizer.get_vocab() != fixed_tokenizer.get_vocab():
        raise GradattrError(
            f"--fixed {options.fixed} has a different vocabulary from --model, so they cannot read the same tokens. "
            "If one tokenizer fits both, name it with --tokenizer."
        )
    with ExitStack() as stack:
        measurer = Measurer.open(options, tokenizer, stack)
        if measurer.targets is not None:
            reported_targets(options, has_loss(measurer.targets))  # refuses a wrong --report-on before any work
        results = {
            name: measurer.measure(load_model(loading), loading.dtype, options.seed)
            for name, loading in (("before", before), ("after", after))
        }

    def read(name: str, key: str) -> np.ndarray:
        return results[name][key]

    runs = {name: [name] for name in results}
    result = behaviour_result(options, read, runs, ["before"], measurer)
    if measurer.other is not None:
        result.loss = other_losses(read, runs, "before", has_loss(measurer.other))
    result.lines.append(f"Before the fix: {before.adapter or before.model}. After it: {options.fixed}.")
    return result
