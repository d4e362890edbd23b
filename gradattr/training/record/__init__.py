"""Defines the files of a run record, and reads them. docs/formats.md describes the format."""
