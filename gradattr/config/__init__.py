"""Every option, declared once. Nothing here imports torch or numpy."""
