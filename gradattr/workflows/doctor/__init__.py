"""This package implements `gradattr doctor`, which checks that gradients are correct and fast on this machine."""
