"""From stores to scores, rankings and selections. torch is imported only to use a GPU."""
