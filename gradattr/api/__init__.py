"""One thin function for each command, which both Python callers and the command line use.

To add a command, write its function here and export it from gradattr/__init__.py. Then declare its options in
gradattr/config, and list it in config/command.py and config/help.py.
"""
