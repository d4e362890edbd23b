"""Reads rows from files, hub data sets and Python objects. discovery.py finds them, and readers.py picks a reader."""
