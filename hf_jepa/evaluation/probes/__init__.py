"""Classifiers that are fitted to frozen features, to measure how good those are.

The table names each class as `file:Class`, so that `--help` can list the probes without importing torch.
"""

PROBES = {
    "knn": "knn:KnnProbe",
    "linear": "linear:LinearProbe",
    "attentive": "attentive:AttentiveProbe",
}
DEFAULT_PROBES = ("knn", "linear")
