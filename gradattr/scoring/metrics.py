"""The score of each row of one block against each row of another."""

import numpy as np

from gradattr.store.numbers import STRETCH, Block


def cosine(train: Block, targets: Block) -> np.ndarray:
    products = _products(train.values, targets.values)
    products *= _inverse_sizes(train)[:, None]
    products *= _inverse_sizes(targets)
    return products.clip(-1, 1, out=products)


def dot(train: Block, targets: Block) -> np.ndarray:
    products = _products(train.values, targets.values)
    products *= train.scales[:, None]
    products *= targets.scales
    return products


# Each takes blocks that are safe for products, and gives float64 [train rows, target rows].
METRICS = {"cosine": cosine, "dot": dot}


def _products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    total = np.zeros((len(left), len(right)))
    for start in range(0, left.shape[1], STRETCH):
        total += left[:, start : start + STRETCH] @ right[:, start : start + STRETCH].T
    return total


def _inverse_sizes(block: Block) -> np.ndarray:
    """What turns the values, as opposed to the scaled rows, into unit vectors. Zero rows stay zero."""
    return np.divide(block.scales, block.norms, out=np.zeros(len(block.norms)), where=block.norms > 0)
