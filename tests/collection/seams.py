"""What these tests reach inside gradattr, beside tests/seams.py."""

import traceback
from concurrent.futures import wait
from dataclasses import asdict

from gradattr.collection import tokenizer as row_tokenizer
from gradattr.collection.batches import balance, tokens_that_fit
from gradattr.collection.collector import Collector
from gradattr.config.model import ModelOptions
from gradattr.gradients import reducers
from gradattr.gradients.attention import cudnn_attention_disabled
from gradattr.gradients.forward import Forward
from gradattr.models.memory import download
from gradattr.models.parallel import bytes_held
from gradattr.models.sharded import load_mapped
from gradattr.models.state import freeze_parameters
from gradattr.models.zero import import_deepspeed
from tests.seams import is_checking

__all__ = [
    "is_checking",
    "Forward",  # these five matter only on a GPU, so a run on a CPU cannot show them
    "download",
    "freeze_parameters",
    "tokens_that_fit",
    "cudnn_attention_disabled",
    "balance",  # which rank computed a row leaves no trace in it
    "import_deepspeed",  # a plain import would spend a minute on compiling an operator
]

# What a verb imports only once its options have been checked.
IMPORTED_LATE = [
    "gradattr.collection.collect",
    "gradattr.attribution.exact.data_files",
    "gradattr.attribution.exact.reranking",
]


def wait_for_output():
    """From within a batch, until those before it have reached the writer. Another thread hands them over."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is Collector.run.__code__:
            wait(frame.f_locals["results"]._unfinished)


def watch_tokenizing(monkeypatch):
    """The name of each set that is tokenized whole. Skipping that changes nothing but the time taken."""
    names, tokenize = [], row_tokenizer.tokenize

    def watched(rows, *arguments, **more):
        if not isinstance(rows, row_tokenizer.SomeRows):
            names.append(rows.sources[0]["name"])
        return tokenize(rows, *arguments, **more)

    monkeypatch.setattr(row_tokenizer, "tokenize", watched)
    return names


def write_headers_without_inputs(monkeypatch):
    """As earlier releases did."""

    def without_inputs(header):
        content = asdict(header)
        del content["data"]["inputs"]
        return content

    monkeypatch.setattr("gradattr.store.directory.header_to_json", without_inputs)


def watch_downloads(monkeypatch):
    """The type and width of each matrix that leaves the device. The store is the same wherever rows are rounded."""
    seen = set()

    def watched(*tensors):
        seen.update((tensor.dtype, tensor.shape[1]) for tensor in tensors if tensor.ndim == 2 and not is_checking())
        return download(*tensors)

    monkeypatch.setattr(reducers, "download", watched)
    return seen


def bytes_on_this_rank(collector):
    """Of weights, and of optimizer state. A tiny model's are lost in the memory of its process."""
    state = sum(values.nbytes for values, _ in collector.transform.state._kept.values())
    return bytes_held(collector.model.module), state


def before_sharding(folder):
    """The model as a rank first loads it. By the first batch it has been replaced by its shards."""
    return load_mapped(ModelOptions(model=str(folder)))
