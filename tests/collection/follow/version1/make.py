"""How commit b1ba5e9 wrote files/, which stand for what users have on disk. Never regenerate them.

It ran once, with that commit on PYTHONPATH, in the empty folder /tmp/gradattr-follow, which the records therefore name.
"""

import json
import shutil
from pathlib import Path

import numpy as np

import gradattr
from tests.tiny import save_tiny

DATA = {
    "rows": [{"prompt": f"Say {word}", "completion": word * 3} for word in ("a", "bc", "def", "ghij", "a")],
    "pairs": [{"prompt": "?", "chosen": chosen, "rejected": rejected} for chosen, rejected in ("ab", "ac", "bc")],
    "targets": [{"prompt": "Say x", "completion": "abc"}, {"prompt": "Hi", "completion": "def"}],
}

if __name__ == "__main__":
    save_tiny("base", hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, head_dim=4)
    for name, rows in DATA.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected = {}
    for name, objective in (("rows", "loss"), ("pairs", "dpo")):
        shared = {"data": f"{name}.jsonl", "objective": objective}
        training = {"params": "lora", "lora_rank": 1, "batch_size": 2, "epochs": 2, "lr": 0.01, "snapshots": 2}
        first, _ = gradattr.train(model="base", out=f"{name}-run", **shared, **training)
        shutil.rmtree(first)
        options = {"follow": f"{name}-run", "target": "targets.jsonl", "overwrite": True, **shared}
        expected[name], expected[f"{name}-targets"] = map(np.array, gradattr.collect(**options, projector="none"))
        gradattr.collect(**options, proj_dim=32, out=f"{name}-store")
    for path in Path().glob("t*.npy*"):
        path.unlink()
    np.savez("expected.npz", **expected)
