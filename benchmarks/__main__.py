"""Runs one benchmark by its name: `python -m benchmarks NAME [ARGUMENTS]`, from the root of the repository."""

import ast
import os
import runpy
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent


def find_benchmarks() -> dict[str, Path]:
    scripts = sorted([*FOLDER.glob("speed/[a-z]*.py"), *FOLDER.glob("quality/[a-z]*.py")])
    by_name = {path.stem.replace("_", "-"): path for path in scripts}
    peers = {"peers": FOLDER / "peers/compare.py", "magic": FOLDER / "peers/magic.py"}
    return by_name | peers | {"gpu": FOLDER / "gpu.py"}


def main() -> None:
    benchmarks = find_benchmarks()
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        print(f"{__doc__}\n")
        for name, path in benchmarks.items():
            summary = (ast.get_docstring(ast.parse(path.read_bytes())) or "").splitlines()[0]
            print(f"  {name:18}{summary}")
        sys.exit(0 if sys.argv[1:] in ([], ["--help"]) else f"\nThere is no benchmark named {sys.argv[1]}.")
    # Some benchmarks start further processes, which must find this package too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(FOLDER.parent), os.getenv("PYTHONPATH")]))
    parts = benchmarks[sys.argv.pop(1)].relative_to(FOLDER.parent).with_suffix("").parts
    runpy.run_module(".".join(parts), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
