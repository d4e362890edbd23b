"""Writes the record of a training run, from a transformers Trainer or from `gradattr train`."""
