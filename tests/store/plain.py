"""What a low-bit store should hold, in plain float64 numpy."""

import numpy as np

BITS = {"int8": 8, "int4": 4, "int1": 1}


def rounded(rows, number_format):
    """Each number goes to the nearest of evenly spaced levels, or the higher of two, and the row is then rescaled."""
    rows, count = np.array(rows, np.float64), 2 ** BITS[number_format]
    for row in rows:
        if row.any():
            reach = min(abs(row).max(), 2.68 * np.sqrt(np.mean(row**2)) if count == 16 else np.inf)
            edges = np.arange(1 - count // 2, count // 2) * (2 * reach / count)
            levels = np.arange(1 - count, count, 2)[np.digitize(row, edges)]
            row[:] = levels * np.sum(row**2) / np.sum(levels * row)
    return rows
