"""`dloss-hf train`: tables and a model in, a folder that `generate` reads out."""
