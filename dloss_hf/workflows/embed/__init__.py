"""`dloss-hf embed`: images or CT volumes in, a store of frozen features out."""
