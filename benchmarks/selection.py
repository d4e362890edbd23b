"""What the recipe picks from a mixed pool, for targets from each of its sources."""

import argparse
from collections import Counter
from pathlib import Path

from mixture import MODEL, SOURCES, write_mixture

import gradattr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="folder with gsm8k_{train,test}.jsonl, dolly_sample.json and mbpp.jsonl")
parser.add_argument("work", type=Path, help="folder for the run; a rerun resumes it")
given = parser.parse_args()

write_mixture(given.data, given.work, rows=600, targets=10)
options = {"model": MODEL, "data": given.work / "pool.jsonl", "out": given.work, "chat_format": "plain"}
lines = ["| Targets | " + " | ".join(SOURCES) + " |"]
for name in SOURCES:
    selection = gradattr.run("run/quick", target=given.work / f"{name}.jsonl", **options)
    counts = Counter(record["source"] for record in selection.records)
    shares = (f"{counts[source]} ({counts[source] / len(selection):.0%})" for source in SOURCES)
    lines.append(f"| {name} | " + " | ".join(shares) + " |")
print("\n".join(lines))
