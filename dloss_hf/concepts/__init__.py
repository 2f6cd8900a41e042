"""Vocabularies of findings, and the tagger that reads them in reports."""
