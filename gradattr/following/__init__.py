"""What a training run recorded, and which of its steps saw each row."""
