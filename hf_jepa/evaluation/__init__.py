"""Measuring what a model has learned: feature extraction, probes, retrieval, generation scores and the report."""
