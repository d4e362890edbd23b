"""Defines the files of a run record, and reads them. docs/record.md describes the format."""
