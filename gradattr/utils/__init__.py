"""Helpers that every package uses. console.py and text.py format output, and three modules write files safely:

files.py        writes one file or folder atomically
outputs.py      decides whether an existing file may be replaced, and writes through files.py
run_folder.py   adds saved settings and a lock, for commands that resume
"""
