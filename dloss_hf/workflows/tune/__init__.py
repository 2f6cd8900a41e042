"""`dloss-hf tune`: a grid search over loss settings, against matched cross-entropy runs."""
