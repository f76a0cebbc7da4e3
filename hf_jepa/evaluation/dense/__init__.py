"""Scores and maps that are made from the features of patches: segmentation and anomalies."""
