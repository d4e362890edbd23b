"""Which training examples cause which behaviour in a language model, and which to train on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradattr.errors import GradattrError
from gradattr.version import __version__

if TYPE_CHECKING:
    from gradattr.api.audit import audit
    from gradattr.api.collect import collect
    from gradattr.api.doctor import doctor
    from gradattr.api.evaluate import evaluate
    from gradattr.api.explain import explain
    from gradattr.api.export import export
    from gradattr.api.info import info
    from gradattr.api.plot import plot
    from gradattr.api.report import report
    from gradattr.api.run import run
    from gradattr.api.score import score
    from gradattr.api.select import select
    from gradattr.api.session import session
    from gradattr.api.trace import trace
    from gradattr.api.train import train
    from gradattr.store.reader import open_store
    from gradattr.training.recording.callback import Recorder

__all__ = [
    "GradattrError",
    "Recorder",
    "__version__",
    "audit",
    "collect",
    "doctor",
    "evaluate",
    "explain",
    "export",
    "info",
    "open_store",
    "plot",
    "report",
    "run",
    "score",
    "select",
    "session",
    "trace",
    "train",
]
_MODULES_OUTSIDE_API = {"open_store": "gradattr.store", "Recorder": "gradattr.training.recording.callback"}


def __getattr__(name: str) -> Any:
    # Each name is imported on first use, because torch takes seconds to load and only some commands need it.
    if name not in __all__:
        raise AttributeError(f"module 'gradattr' has no attribute {name!r}")
    return getattr(import_module(_MODULES_OUTSIDE_API.get(name, f"gradattr.api.{name}")), name)


def __dir__() -> list[str]:
    return __all__
