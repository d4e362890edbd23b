"""Peak resident memory of `collect` over the floor's, each in a process of its own, and with ten times the rows."""

import resource
import subprocess
import sys
import tempfile

import torch
from common import DEVICE, arguments, chat_rows, load, run_floor


def peak_of_this_process(work: str, lora: bool, rows: list) -> float:
    model = load(lora_rank=8 if lora else None)
    if work == "floor":
        run_floor(model, rows)
    else:
        import gradattr

        with tempfile.TemporaryDirectory() as folder:
            gradattr.collect(model, rows, out=f"{folder}/train.npy")
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--child", nargs=2, help="measure one case in this process")
    args = parser.parse_args()
    if args.child:
        print(peak_of_this_process(args.child[0], args.child[1] == "lora", chat_rows(args.data, args.rows)))
        sys.exit()

    def peak(work: str, params: str, rows: int) -> float:
        command = [sys.executable, __file__, str(args.data), "--rows", str(rows), "--child", work, params]
        return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])

    for params in ("full", "lora"):
        floor, ours = peak("floor", params, args.rows), peak("collect", params, args.rows)
        print(f"{params}: floor {floor:.0f} MB, collect {ours:.0f} MB, ratio {ours / floor:.2f}", flush=True)
        if params == "full":
            larger = peak("collect", params, 10 * args.rows)
            print(f"{params}, ten times the rows: {larger:.0f} MB, {larger / ours:.2f} times as much", flush=True)
