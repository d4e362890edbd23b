"""Trains models, records training runs, and replays them.

- `gradattr train` starts in train.py. Its loop is in loop.py, and its engines are in optimizer.py and zero.py.
- `recording/` writes the record of a run, from that loop or from a transformers Trainer.
- `record/` defines the record's files and reads them.
- `matching/` finds the row of the user's data that each recorded sequence came from.
- replay.py trains on a record's batches again, with some labels masked.
"""
