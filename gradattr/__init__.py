"""Which training examples cause which behaviour in a language model, and which to train on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradattr.errors import GradattrError
from gradattr.version import __version__

if TYPE_CHECKING:
    from gradattr.store import open_store
    from gradattr.training.callback import Recorder
    from gradattr.verbs.audit import audit
    from gradattr.verbs.collect import collect
    from gradattr.verbs.doctor import doctor
    from gradattr.verbs.evaluate import evaluate
    from gradattr.verbs.explain import explain
    from gradattr.verbs.export import export
    from gradattr.verbs.info import info
    from gradattr.verbs.plot import plot
    from gradattr.verbs.report import report
    from gradattr.verbs.run import run
    from gradattr.verbs.score import score
    from gradattr.verbs.select import select
    from gradattr.verbs.session import session
    from gradattr.verbs.trace import trace
    from gradattr.verbs.train import train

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
_HOMES = {"open_store": "gradattr.store", "Recorder": "gradattr.training.callback"}


def __getattr__(name: str) -> Any:
    # Imported on first use, since torch takes seconds to load and only some verbs need it.
    if name not in __all__:
        raise AttributeError(f"module 'gradattr' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, f"gradattr.verbs.{name}")), name)


def __dir__() -> list[str]:
    return __all__
