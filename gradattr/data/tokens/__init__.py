"""Turns the content of rows into token ids and labels. tokenization.py has the main loop."""
