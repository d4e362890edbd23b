"""The `gradattr doctor` command."""

from typing import Any

from typing_extensions import Unpack

from gradattr.config.collect import DoctorOptions
from gradattr.config.declare import parse, validate_options
from gradattr.config.keywords import DoctorKeywords
from gradattr.errors import GradattrError
from gradattr.utils.console import format_count, printable
from gradattr.workflows.command_wrapper import command


@command(DoctorOptions)
def doctor(model: Any = None, **options: Unpack[DoctorKeywords]) -> None:
    """Print versions and devices, and check gradattr's fast gradient code against autograd on this machine.

    Args:
        model: A model to time on random tokens. The checks themselves use tiny random models.

    Returns:
        None. The results are printed, and a failed check raises GradattrError.

    Example:
        gradattr.doctor("my-model", params="lora")
    """
    keywords = validate_options(DoctorOptions, {"model": model, **options})
    parsed = parse(DoctorOptions, keywords)

    # torch takes seconds to import, so that waits until the options have been checked.
    from gradattr.models import choose_device
    from gradattr.workflows.doctor.checks import describe_machine, run_checks
    from gradattr.workflows.doctor.timing import time_model

    device = choose_device(parsed.loading.device)
    print(describe_machine(), f"\nRelative error against float32 autograd, on {device}:", sep="\n", flush=True)
    failures = []
    for check in run_checks(device):
        print(printable(str(check)), flush=True)
        if check.failure:
            failures.append(check)
    if keywords.keys() & {"model", "adapter"}:
        keywords.pop("row_tokens", None)
        print(f"\n{time_model(keywords, parsed.row_tokens)}")
    if failures:
        raise GradattrError(
            f"{format_count(len(failures), 'check')} failed, such as {failures[0].name} in {failures[0].dtype}. "
            "Use a precision that passed, or collect with --plain-autograd."
        )
    print("\nAll checks passed.")
