"""Everything that needs a GPU, offline, in one run: doctor, collection, unrolling, search, and the GPU tests.

The models have random weights in bfloat16: Llama-3-8B's shapes for collection, and Llama-3.2-1B's for unrolling.
`--cpu` runs the same steps on small shapes. Figures go to --out as they come. It exits with 1 if a step failed.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parent.parent
os.environ |= {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
sys.path.insert(0, str(ROOT))  # gradattr need not be installed
if "--cpu" in sys.argv:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import numpy as np  # noqa: E402
import torch  # noqa: E402
from transformers import AutoModelForCausalLM, LlamaConfig  # noqa: E402

import gradattr  # noqa: E402
from benchmarks.speed.search import DIMS, best_time  # noqa: E402
from benchmarks.support.interleaving import peak_bytes  # noqa: E402
from benchmarks.support.models import DEVICE, now, run_frozen_pass, with_adapter  # noqa: E402
from benchmarks.support.random_stores import random_header, write_random_store  # noqa: E402
from gradattr.attribution.from_stores import scoring  # noqa: E402
from gradattr.attribution.unroll.sweep import Sweep  # noqa: E402

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
LLAMA_3_8B = dict(zip(KEYS, (4096, 14336, 32, 32, 8), strict=True)) | {"vocab_size": 128256}
LLAMA_3_1B = dict(zip(KEYS, (2048, 8192, 16, 32, 8), strict=True)) | {"vocab_size": 128256}
SMALL = dict(zip(KEYS, (160, 320, 2, 4, 2), strict=True)) | {"vocab_size": 512}
COLLECTS = {"8,192 float16": {"proj_dim": 8192}, "131,072 int1": {"proj_dim": 131072, "store_dtype": "int1"}}
FROZEN_PASS_BYTES_A_TOKEN = 8e6  # the model's own blocks and the logits, with room to spare
PROBE_TOKENS = 21  # in the batch on which `collect` tests a model
WARM_UP_ROWS = 16
CHECKED_ROWS = 32  # how many rows of a searched store are also scored with numpy
STEPS = ["doctor", "speed", "unrolling", "search", "tests"]
STEP_SECONDS = 150
PYTEST_FLAGS = ("-q", "-p", "no:cacheprovider", "--continue-on-collection-errors")


def random_rows(count: int, typical: int, vocabulary: int) -> list[dict[str, list[int]]]:
    """Lengths are spread as in chat data, and the second half of each row is labelled."""
    random, rows = np.random.default_rng(0), []
    for length in (typical * random.lognormal(0, 0.5, count)).clip(24, 4 * typical).astype(int):
        ids = random.integers(vocabulary, size=length).tolist()
        rows.append({"input_ids": ids, "labels": [-100] * (length // 2) + ids[length // 2 :]})
    return rows


def frozen_pass_operations(model: torch.nn.Module, rows: list[dict[str, list[int]]]) -> float:
    """Count the operations of a frozen forward and backward pass: 4 for each weight and token, plus attention."""
    config, lengths = model.config, np.array([len(row["labels"]) for row in rows], float)
    blocks = sum(weight.numel() for name, weight in model.named_parameters() if ".layers." in name)
    labelled = sum(label != -100 for row in rows for label in row["labels"])
    attention = 6 * config.num_hidden_layers * config.hidden_size * (lengths**2).sum()
    return 4 * blocks * lengths.sum() + 4 * config.vocab_size * config.hidden_size * labelled + attention


def product_rate(side: int, dtype: torch.dtype) -> float:
    """FLOP/s of a large matrix product, which is the most that the device gives in practice."""
    x, best = torch.randn(side, side, dtype=dtype, device=DEVICE), 0.0
    for _ in range(5):
        start = now()
        for _ in range(10):
            x @ x
        best = max(best, 20 * side**3 / (now() - start))
    return best


@contextmanager
def noting_first_batch(times: list[float]) -> Iterator[None]:
    """Append the time at which the first batch starts. A hook would change how `collect` runs, so this patches."""
    embed = torch.nn.Embedding.forward

    def forward(layer: torch.nn.Embedding, ids: torch.Tensor) -> torch.Tensor:
        if not times and ids.numel() > PROBE_TOKENS and torch.is_grad_enabled():
            times.append(now())
        return embed(layer, ids)

    with patch.object(torch.nn.Embedding, "forward", forward):
        yield


def measured(work: Callable[..., object], *arguments: object, **options: object) -> tuple[float, float, int]:
    """Return the seconds from the first batch on, the seconds before it, and the peak memory in bytes."""
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    first: list[float] = []
    start = now()
    with noting_first_batch(first):
        work(*arguments, **options)
    return now() - first[0], first[0] - start, peak_bytes()


def speed_table(shapes: dict[str, int], count: int, typical: int, peak: float | None) -> Iterator[str]:
    on_gpu = DEVICE.type == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    torch.manual_seed(0)
    with DEVICE:
        config = LlamaConfig(**shapes, max_position_embeddings=8192)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    rows = random_rows(count, typical, shapes["vocab_size"])
    total, rate = frozen_pass_operations(model, rows), peak or product_rate(8192 if on_gpu else 512, dtype)
    budget = min(8192, int(torch.cuda.mem_get_info()[0] / FROZEN_PASS_BYTES_A_TOKEN)) if on_gpu else 512
    yield (
        f"{count} rows of {np.mean([len(row['labels']) for row in rows]):.0f} tokens on {DEVICE}, in {dtype}. "
        f"The frozen pass runs batches of {budget:,} tokens. The peak is {rate / 1e12:,.2f} TFLOP/s, "
        f"{'as given' if peak else 'measured on a large matrix product'}.\n"
    )
    yield "| Weights | Case | Rows a second | Frozen passes | Set-up, s | Share of peak FLOP/s | Memory, GB |"
    yield "|---|---|---|---|---|---|---|"
    for params in ("All", "LoRA"):
        model = model if params == "All" else with_adapter(model, 8)
        # The frozen pass would otherwise pay for cuDNN's planning of each new shape, which `collect` avoids.
        torch.backends.cuda.enable_cudnn_sdp(False)
        run_frozen_pass(model, rows[:WARM_UP_ROWS], budget)
        figures = {"The frozen pass": measured(run_frozen_pass, model, rows, budget)}
        torch.backends.cuda.enable_cudnn_sdp(True)
        for case in ("The frozen pass", *COLLECTS):
            if case in COLLECTS:
                with tempfile.TemporaryDirectory() as folder:
                    # Triton compiles the projection's kernel on first use, once for each dtype and kind of fold.
                    gradattr.collect(model, rows[:WARM_UP_ROWS], out=f"{folder}/warm-up", **COLLECTS[case])
                    figures[case] = measured(gradattr.collect, model, rows, out=f"{folder}/store", **COLLECTS[case])
                    if gradattr.open_store(f"{folder}/store").facts().flags.any():
                        raise RuntimeError("Some rows are flagged, so these figures would mean nothing.")
            seconds, set_up, memory = figures[case]
            yield (
                f"| {params} | {case} | {count / seconds:,.1f} | {seconds / figures['The frozen pass'][0]:.2f} "
                f"| {set_up:.1f} | {total / seconds / rate:.0%} | {memory / 1e9:.1f} |"
            )


def unrolling_figures(shapes: dict[str, int], steps: int, typical: int) -> Iterator[str]:
    """Train a recorded LoRA adapter, and time the sweep back over that run for one target and for three."""
    dtype = "bfloat16" if DEVICE.type == "cuda" else "float32"
    rows = random_rows(8 * steps + 3, typical, shapes["vocab_size"])
    rows, targets, sweeps, run_sweep = rows[3:], rows[:3], [], Sweep.run

    def timed_sweep(*arguments: object) -> object:
        start = now()
        state = run_sweep(*arguments)
        sweeps.append(now() - start)
        return state

    with tempfile.TemporaryDirectory() as folder:
        with DEVICE:
            config = LlamaConfig(**shapes, max_position_embeddings=8192)
            AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).save_pretrained(f"{folder}/model")
        layers = [f"{name}_proj" for name in (*"qkvo", "gate", "up", "down")]
        lora = {"params": "lora", "lora_targets": layers, "lr": 1e-4, "batch_size": 8, "micro_batch_size": 8}
        gradattr.train(model=f"{folder}/model", data=rows, out=f"{folder}/run", dtype=dtype, **lora)
        metrics = Path(folder, "run/metrics.jsonl").read_text().splitlines()
        seconds = [json.loads(line)["seconds"] for line in metrics]
        training = sum(seconds[1:]) * steps / (steps - 1)  # the first step also starts the GPU's libraries
        yield f"Training LoRA on every linear layer for {steps} steps of 8 rows takes {training:.1f} s, in {dtype}."
        gradattr.score(rows, targets[:1], unroll=f"{folder}/run", dtype=dtype)  # the first call imports modules
        with patch.object(Sweep, "run", timed_sweep):
            gradattr.score(rows, targets[:1], unroll=f"{folder}/run", dtype=dtype)
            one_target = sum(sweeps)
            yield f"Unrolling it for one target takes {one_target / training:.2f} times as long."
            gradattr.score(rows, targets, unroll=f"{folder}/run", dtype=dtype)
            yield f"Each further target takes {(sum(sweeps) - 2 * one_target) / 2 / training:.2f} times as long."


def search_figures(rows: int) -> Iterator[str]:
    """Time `gradattr.score` on the device and on all CPU cores, and compare its scores with numpy's."""
    devices = {f"torch on {DEVICE.type}": DEVICE.type}
    if find_spec("numkong"):
        devices["the CPU kernels"] = None
    else:
        yield "The CPU kernels are not timed, because numkong is not installed.\n"
    yield "| Rows | Store | Targets | Multiplied by | Seconds | Largest error, in standard errors |"
    yield "|---|---|---|---|---|---|"
    for number_format in ("float16", "int1"):
        with tempfile.TemporaryDirectory() as folder:
            train, dim = Path(folder, "train"), DIMS[number_format]
            write_random_store(train, rows, random_header(dim, number_format))
            first_rows = next(gradattr.open_store(train).blocks())[:CHECKED_ROWS].astype(np.float64)
            for count in (1, 100):
                targets = Path(folder, f"targets-{count}")
                write_random_store(targets, count, random_header(dim, "float32"))
                expected = first_rows @ np.asarray(gradattr.open_store(targets), np.float64).T
                score = partial(gradattr.score, train, targets, metric="dot")
                for name, device in devices.items():
                    # `score` would otherwise choose the device and the method itself, by the size of the job.
                    with (
                        patch.object(scoring._StoreScorer, "_device", device),
                        patch.object(scoring, "MIN_SCAN_NUMBERS", 0),
                    ):
                        scores = score()  # which also warms up the device
                        seconds = best_time(score, 1, now)
                    error = (
                        np.abs(np.asarray(scores)[:CHECKED_ROWS] - expected) / scores.errors()[:CHECKED_ROWS]
                    ).max()
                    yield f"| {rows:,} | {number_format} | {count} | {name} | {seconds:.3f} | {error:.2g} |"
                    if not error <= 0.2:
                        raise RuntimeError("The scores differ from numpy's by more than a fifth of a standard error.")


def output_of(*arguments: str) -> Iterator[str]:
    """Run a Python module, and yield its lines as they come, so that a step which is stopped keeps its output."""
    command = [sys.executable, "-u", "-m", *arguments]
    with subprocess.Popen(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        timer = threading.Timer(STEP_SECONDS, process.kill)
        timer.start()
        yield "```"
        yield from (line.rstrip() for line in process.stdout)
        yield "```"
        timer.cancel()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--cpu", action="store_true", help="small shapes on the CPU, to try this script")
    parser.add_argument("--rows", type=int, help="default: 512, or 24 with --cpu")
    parser.add_argument("--peak-tflops", type=float, help="the data sheet's figure, in place of a measured one")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    args = parser.parse_args()
    if DEVICE.type != "cuda" and not args.cpu:
        sys.exit("torch sees no GPU. To try this script without one, give --cpu.")
    shapes, count, typical = (SMALL, 24, 48) if args.cpu else (LLAMA_3_8B, 512, 320)
    marked = sorted(str(path) for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text())
    steps = {
        "doctor": output_of("gradattr", "doctor"),
        "speed": speed_table(shapes, args.rows or count, typical, args.peak_tflops and args.peak_tflops * 1e12),
        "unrolling": unrolling_figures(*((SMALL, 2, 24) if args.cpu else (LLAMA_3_1B, 16, 320))),
        "search": search_figures(64 if args.cpu else 65_536),
        "tests": output_of("pytest", *PYTEST_FLAGS, "-m", "gpu and not real_model", *marked),
    }
    failed, began = [], time.perf_counter()
    with args.out.open("w") as report:

        def write(text: str) -> None:
            print(text, flush=True)
            print(text, file=report, flush=True)

        for name in args.steps:
            write(f"\n## {name.title()}\n")
            try:
                for line in steps[name]:
                    write(line)
            except Exception:  # one failure must not cost the other steps their figures
                failed.append(name)
                write(f"\n```\n{traceback.format_exc()}```")
            gc.collect()
            torch.cuda.empty_cache()
        write(
            f"\n{'Failed: ' + ', '.join(failed) if failed else 'All passed'}, in {time.perf_counter() - began:.0f} s."
        )
    sys.exit(bool(failed))
