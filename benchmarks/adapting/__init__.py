"""Adapting a downloaded encoder, beside that download as it is."""
