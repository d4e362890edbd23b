"""`gradattr audit`: what may be wrong with a store's rows, with no target."""
