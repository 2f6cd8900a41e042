"""From a model's forward pass to the log-probabilities that the loss needs."""
