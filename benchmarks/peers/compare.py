"""gradattr beside bergson, dattri-llm and TRAK: time, memory, size, cosine error and LDS. See docs/benchmarks.md.

The peers are installed into WORK/peers-venv. Figures go to WORK/peers/PART.json, and to stdout as Markdown.
"""

import json
import sys
from pathlib import Path

from benchmarks.peers import collection, install, oracle, prediction
from benchmarks.support.models import DEVICE, arguments, chat_rows

PARTS = [*collection.CASES, "lds", "oracle"]
TOOLS = ["gradattr", "bergson", "dattri", "trak"]


def main() -> None:
    parser = arguments(__doc__, rows=36)
    parser.add_argument("work", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--setting", default="pythia", help="of `retraining`, for the part lds")
    parser.add_argument("--recipes", nargs="+", choices=sorted({item for _, item in prediction.RECIPES.values()}))
    parser.add_argument("--seed", type=int, default=0, help="of every tool's projection")
    args = parser.parse_args()
    if args.rows < 2:
        parser.error("a cosine needs --rows of 2 or more")
    work = args.work.resolve()
    folder = work / "peers"
    folder.mkdir(parents=True, exist_ok=True)
    pythons = {tool: Path(sys.executable) if tool == "gradattr" else install.peers_python(work) for tool in args.tools}
    setting = {"device": str(DEVICE), "seed": args.seed, "versions": [*install.pins(), *install.PEERS]}
    for part in args.parts:
        if part == "oracle":
            print(oracle.measure(args.data, work, install.peers_python(work)), flush=True)
            continue
        if part == "lds":
            results = prediction.measure(args.data, work, args.setting, pythons, args.recipes, args.seed)
        else:
            sample = chat_rows(args.data, args.rows + collection.PILOT_ROWS)
            results = collection.measure(part, sample, folder, pythons, args.seed)
        (folder / f"{part}.json").write_text(json.dumps(setting | {"results": results}, indent=1) + "\n")
        print(prediction.table(results) if part == "lds" else collection.table(part, results), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
