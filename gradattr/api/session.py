from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from gradattr.attribution.inputs import open_inputs
from gradattr.collection.spec import GradientSpec, is_adapter
from gradattr.config.collect import LINEAR_TRANSFORMS, OPTIMIZER_TRANSFORMS, WorkOptions
from gradattr.config.command import accepts_options
from gradattr.config.declare import parse, parse_subset, validate_options
from gradattr.config.keywords import SessionKeywords
from gradattr.config.score import SessionOptions
from gradattr.errors import GradattrError
from gradattr.store import open_store, read_header
from gradattr.utils.console import quiet_libraries

if TYPE_CHECKING:
    from gradattr.attribution.explain.session import Session


@accepts_options(SessionOptions)
@quiet_libraries()
def session(train: Any, model: Any = None, **options: Unpack[SessionKeywords]) -> "Session":
    """Keep a store and its model loaded, to `score` new targets against it and to `explain` a score.

    Args:
        train: A store of training rows, or its path.
        model: The model that the store was collected with, if it has moved or is already loaded. Its weights are
            checked against the store, and a live model is unchanged between calls.

    Returns:
        A session. Close it, or use it in a `with` block, to free the model.

    Example:
        with gradattr.session("train.npy") as live:
            print(live.score(prompt="What is 2 + 2?", reply="5"))
    """
    given = validate_options(SessionOptions, {"model": model, **options})
    store = open_store(train)
    header = read_header(store)
    if len(header.checkpoints) > 1:
        raise GradattrError(
            f"{store.path} holds {len(header.checkpoints)} checkpoints, and a session keeps one model loaded. "
            "Give it one of them: open_store(TRAIN).checkpoint(-1)."
        )
    if header.settings.get("checkpoints") and not given.keys() & {"model", "adapter"}:
        folder = header.checkpoints[0].name
        given["adapter" if is_adapter(Path(folder)) else "model"] = folder
    needing = [name for name in OPTIMIZER_TRANSFORMS if name not in LINEAR_TRANSFORMS]
    if "optimizer_state" in given and header.transform not in needing:
        raise GradattrError(
            f"optimizer_state is needed only for {' and '.join(needing)}, not for {store.path}. Drop it."
        )
    chosen = parse(SessionOptions, given)
    inputs = open_inputs(store, (), chosen.proj_dim)
    given = {
        key: own for key, own in given.items() if key not in ("data", "proj_dim") and not key.startswith("target_")
    }
    spec = GradientSpec.from_store(store, given)
    # Only now is torch imported, which takes seconds.
    from gradattr.attribution.explain.session import Session

    return Session(spec, parse_subset(WorkOptions, given), inputs, chosen)
