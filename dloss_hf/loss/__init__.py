"""The objective, on plain tensors."""
