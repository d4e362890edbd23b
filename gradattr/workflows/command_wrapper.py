"""The `command` decorator, which gives each function in gradattr/api what all commands have in common."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from gradattr.config.command import Function, accepts_options
from gradattr.utils.console import quiet_libraries
from gradattr.utils.outputs import protect_inputs
from gradattr.workflows.input_paths import find_input_paths


def command(options_class: type) -> Callable[[Function], Function]:
    """Make a function a command whose `**options` are those that `options_class` declares.

    Options that would have no effect are refused before the function runs. While it runs, none of its input files can
    be replaced or deleted, and other libraries' progress bars and log warnings are hidden.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            arguments = signature.bind(*args, **kwargs).arguments
            arguments |= arguments.pop("options", {})
            with protect_inputs(find_input_paths(options_class, arguments)), quiet_libraries():
                return function(*args, **kwargs)

        return accepts_options(options_class)(cast(Function, call))

    return decorate
