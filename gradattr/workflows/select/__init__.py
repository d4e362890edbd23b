"""This package implements `gradattr select`, which chooses rows by their scores and writes them to a file."""
