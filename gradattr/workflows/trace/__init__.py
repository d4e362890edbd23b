"""The parts of `gradattr trace` that no other verb has."""
