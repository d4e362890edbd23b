import pytest

import gradattr
from tests.tiny import token_rows

PATTERN = r"mlp\..*weight"


@pytest.fixture(scope="session")
def setting(llama_folder):
    """Row 3 and target 1 carry no loss."""
    rows, targets = token_rows(13), token_rows(6, seed=1)
    for row in (rows[3], targets[1]):
        row["labels"] = [-100] * len(row["labels"])
    sets = {"model": llama_folder, "data": rows, "target": targets}
    return sets | {"params": PATTERN, "lr": 0.01, "epochs": 2, "batch_size": 4, "schedule": "linear"}


@pytest.fixture(scope="session")
def truth(setting, tmp_path_factory):
    """A finished ground truth of 6 subsets. Shared: copy it before changing it."""
    out = tmp_path_factory.mktemp("lds") / "truth"
    gradattr.evaluate("lds", **setting, runs=6, out=out)
    return out
