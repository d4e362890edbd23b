"""Stores, which keep one projected gradient for each row of the data. docs/formats.md describes their files.

Start with reader.py and writer.py. Both rest on shard_folder.py (a store's folder), array_record.py (a store as a .npy
file), shard.py and number_formats.py. The writer asks resume.py what to do with an existing folder, and npy_output.py
what to do with an existing .npy file. Importing this package does not import torch.
"""

from gradattr.store.reader import Store, open_store

__all__ = ["Store", "open_store"]
