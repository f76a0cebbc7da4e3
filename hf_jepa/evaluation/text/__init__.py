"""Scores of a dual encoder: retrieval and zero-shot classification."""
