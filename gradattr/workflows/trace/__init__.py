"""`gradattr trace`, which goes from a behaviour to its cause and a repair. Start with pipeline.py."""
