"""What the preset costs: the time of its fit and of each row, over the frozen pass's, and its peak memory.

A row's cost is taken between the first batch and the last, so it leaves out loading the fit and writing the store.
Batches run in one thread, as the fit's do.
"""

import resource
import tempfile

from transformers import AutoTokenizer

import gradattr
from benchmarks.speed.collect import ADAPTERS
from benchmarks.support.models import MODEL, arguments, chat_rows, load, now, run_frozen_pass
from gradattr.collection.collector import Collector
from gradattr.gradients.transforms.ekfac import Ekfac

if __name__ == "__main__":
    parser = arguments(__doc__, rows=8)
    parser.add_argument("--params", choices=ADAPTERS, default="full")
    args = parser.parse_args()
    rows, model, twin = chat_rows(args.data, args.rows), load(**ADAPTERS[args.params]), load(**ADAPTERS[args.params])
    seconds = dict.fromkeys(["fit", "passes", "rows", "baseline"], 0.0)
    launch, fit = Collector._run_group, Ekfac.fit

    def timed_launch(*arguments):
        start = now()
        computed = launch(*arguments)()
        seconds["rows" if seconds["fit"] else "passes"] += (middle := now()) - start
        if seconds["fit"]:
            run_frozen_pass(twin, [rows[row] for row in computed.rows])
            seconds["baseline"] += now() - middle
        return lambda: computed

    def timed_fit(*arguments):
        start = now()
        arrays = fit(*arguments)
        seconds["fit"] = now() - start
        print(f"The fit holds {sum(array.nbytes for array in arrays.values()) / 1e6:.0f} MB.")
        return arrays

    for item, other in zip(model.parameters(), twin.parameters(), strict=True):
        other.data = item.data
    run_frozen_pass(twin, rows[:1])
    model.register_forward_hook(lambda *_: None)  # any hook keeps `collect` to one thread
    Collector._run_group, Ekfac.fit = timed_launch, timed_fit
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        gradattr.collect(model, rows, tokenizer=tokenizer, out=f"{folder}/store", bytes_per_row=16384)
    print(f"A row takes {seconds['rows'] / seconds['baseline']:.2f} times the frozen pass.")
    print(f"The fit's two passes take {seconds['passes'] / seconds['baseline']:.2f} frozen passes of the sampled rows.")
    print(f"Its eigenvectors take {seconds['fit'] - seconds['passes']:.0f} s.")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB.")
