"""The internals that tests of models reach. Each is something that the public API cannot show or set."""

import torch

from gradattr.collection import loaded_model as collected_model
from gradattr.config.model import LoraOptions, ModelOptions
from gradattr.models import adapter_weights, attach_lora, canonical_name, fingerprint, load, named_weights, sharded

__all__ = [
    # A store lists names, but not the tensors that they belong to, and wrappers such as FSDP's need several ranks.
    "adapter_weights",
    "canonical_name",
    "named_weights",
]

# A store holds only one hash over all of its tensors' digests.
tensor_digest = fingerprint.tensor_digest


def with_fresh_adapter(model, seed=0, **options):
    """The adapter of `collect(params="lora")`, which takes it off again before autograd could be run on it."""
    return attach_lora(model, LoraOptions(**options), seed).eval()


def loaded_model(**options):
    """No verb gives back the model that it loaded."""
    return load.load_model(ModelOptions(**options))


def loaded_for_sharding(**options):
    """A verb loads a model like this only on several ranks."""
    return sharded.load_mapped(ModelOptions(**options))


def loaded_tokenizer(**options):
    """No verb gives back the tokenizer that it loaded."""
    return load.load_tokenizer(load.resolve_names(ModelOptions(**options)))


def fingerprints_within_a_run(folder):
    """A function that loads and hashes `folder`. A verb cannot be paused between checkpoints to replace a file."""
    options, cache = ModelOptions(model=str(folder), device="cpu"), {}
    return lambda: fingerprint.SavedModel(options, cache, sharded=False).fingerprints(load.load_model(options)).weights


def count_loads(monkeypatch):
    """A second load gives the same fingerprints, and only takes longer."""
    return _calls_of(monkeypatch, load, "_pretrained")


def count_digests(monkeypatch):
    """So does hashing a tensor again."""
    return _calls_of(monkeypatch, fingerprint, "tensor_digest")


def choose_precision_as_on_cuda(monkeypatch, *, bfloat16=True):
    """Only the choice of precision sees a GPU. The work is done on the CPU."""
    default_dtype = load.default_dtype

    def as_on_cuda(options):
        with monkeypatch.context() as patch:
            patch.setattr(load, "choose_device", lambda name: torch.device("cuda"))
            patch.setattr(load, "_has_bfloat16", lambda device: bfloat16)
            return default_dtype(options)

    monkeypatch.setattr(load, "default_dtype", as_on_cuda)


def record_variant_as_first_release(monkeypatch):
    """It missed the RoPE settings of a multimodal model, and no option makes a store without them."""
    monkeypatch.setattr(collected_model, "variant", lambda model, **_: fingerprint.variant(model, of_text=False))


def _calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls
