"""Run on two ranks: train each case in FOLDER/cases.json, into a folder of its name."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from gradattr.errors import GradattrError
from tests.training.runs import interrupted_after, train

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    for name, options in json.loads((folder / "cases.json").read_text()).items():
        print("case", name, flush=True)
        if name.endswith(("resumed", "stopped")):
            with interrupted_after(5):
                train(out=folder / name, **options)
        try:
            if not name.endswith("stopped"):
                train(out=folder / name, **options)
        except GradattrError as error:
            (folder / f"{name}.refusal").write_text(str(error))
    dist.destroy_process_group()
