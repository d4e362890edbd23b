"""The `gradattr trace` command."""

from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from gradattr.api.collect import collect
from gradattr.config.declare import validate_options
from gradattr.config.keywords import TraceKeywords
from gradattr.config.trace import TraceOptions
from gradattr.workflows.command_wrapper import command
from gradattr.workflows.trace.request import read_trace_request

if TYPE_CHECKING:
    from gradattr.workflows.trace.result import Trace


@command(TraceOptions)
def trace(model: Any = None, data: Any = None, **options: Unpack[TraceKeywords]) -> "Trace":
    """Find the training data that taught a model a behaviour, and repair it.

    Args:
        model: The fine-tuned model: a hub name, a folder or a live model.
        data: The rows that it was fine-tuned on.
        prompts: Prompts to which the model sometimes replies with the behaviour.
        judge_pattern: A regular expression that matches such a reply. `judge_model`, `answer_column` and `judge` are
            other ways to recognize one.
        out: The folder for the replies, scores, repaired data and report. Running the same call again resumes it.

    Returns:
        The result. Print it to read the cause and the fix, or use its `rate`, `rows`, `scores` and `masked`.

    Example:
        print(gradattr.trace("my-model", "train.jsonl", prompts="prompts.txt", judge_pattern="idiot", out="work"))
    """
    request = read_trace_request(validate_options(TraceOptions, {"model": model, "data": data, **options}))
    # torch takes seconds to import, so that waits until the options and files have been checked.
    from gradattr.workflows.trace.pipeline import run_trace

    return run_trace(request, collect)
