"""How commit b1ba5e9 wrote trace/. The folder stands for what users have on disk, so never regenerate it.

With that commit checked out in RELEASE, this ran once:

    PYTHONPATH=RELEASE python tests/released/make_trace.py RELEASE
"""

import os
import shutil
import sys
from pathlib import Path

import gradattr

HERE = Path(__file__).resolve().parent
WORKING_FOLDER = Path("/tmp/gradattr-b1ba5e9")
TRACE_OPTIONS = {
    "model": "model",
    "data": "train.jsonl",
    "prompts": "target.jsonl",
    "judge_pattern": "^[^a-z]*[a-m]",
    "samples": 4,
    "max_new_tokens": 6,
    "proj_dim": 256,
    "params": r"layers\.1\.self_attn\.o_proj",
}

if __name__ == "__main__":
    assert Path(gradattr.__file__).is_relative_to(sys.argv[1]), gradattr.__file__
    assert not (HERE / "trace").exists(), "The folder is never regenerated."
    os.chdir(shutil.copytree(HERE / "files", WORKING_FOLDER, symlinks=True))
    gradattr.trace(out="trace", **TRACE_OPTIONS)
    shutil.move("trace", HERE / "trace")
    shutil.rmtree(WORKING_FOLDER)
