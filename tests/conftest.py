import os

import pytest
import torch
from hypothesis import settings

from tests.tiny import save_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers already fill the cores, and spinning OpenMP threads would only slow each other.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    """A saved tiny Llama with tied embeddings and its tokenizer. Shared: copy it before changing it."""
    return save_tiny(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)
