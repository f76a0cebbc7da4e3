"""Classifiers that are fitted to frozen features, to measure how good those are."""
