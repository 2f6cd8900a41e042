"""`dloss-hf generate`: a trained model and a table of scans in, reports out."""
