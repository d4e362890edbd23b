from typing import Any

from typing_extensions import Unpack

from gradattr.config.collect import DoctorOptions
from gradattr.config.command import accepts_options
from gradattr.config.declare import parse, validate_options
from gradattr.config.keywords import DoctorKeywords
from gradattr.errors import GradattrError
from gradattr.utils.console import format_count, printable, quiet_libraries


@accepts_options(DoctorOptions)
@quiet_libraries()
def doctor(model: Any = None, **options: Unpack[DoctorKeywords]) -> None:
    """Print versions and devices, check the fast paths against autograd, and time `model` if there is one.

    Raises GradattrError on a mismatch.
    """
    given = validate_options(DoctorOptions, {"model": model, **options})
    chosen = parse(DoctorOptions, given)
    has_model = bool(given.keys() & {"model", "adapter"})
    # Only now is torch imported, which takes seconds.
    from gradattr.models import choose_device
    from gradattr.workflows.doctor.checks import describe_machine, run_checks
    from gradattr.workflows.doctor.timing import time_model

    device = choose_device(chosen.loading.device)
    print(describe_machine(), f"\nRelative error against float32 autograd, on {device}:", sep="\n", flush=True)
    failures = []
    for check in run_checks(device):
        print(printable(str(check)), flush=True)
        if check.failure:
            failures.append(check)
    if has_model:
        given.pop("row_tokens", None)
        print(f"\n{time_model(given, chosen.row_tokens)}")
    if failures:
        raise GradattrError(
            f"{format_count(len(failures), 'check')} failed, such as {failures[0].name} in {failures[0].dtype}. "
            "Use a precision that passed, or collect with --plain-autograd."
        )
    print("\nAll checks passed.")
