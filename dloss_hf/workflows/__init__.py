"""Whole jobs behind the commands: train, generate, embed, tune and the demo."""
