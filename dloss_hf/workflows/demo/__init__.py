"""`dloss-hf demo`: one tiny model, trained on drawings with and without Diagnostic Loss."""
