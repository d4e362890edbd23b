"""Every option, declared once. Nothing here imports torch or numpy, so that help and refusals are quick."""
