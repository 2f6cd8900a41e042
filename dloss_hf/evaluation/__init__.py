"""Scores for generated reports, and paired comparisons between runs."""
