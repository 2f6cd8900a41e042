"""A report model over frozen features: a projector, a prompt and a causal decoder."""
