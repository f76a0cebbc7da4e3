"""The values that the commands' options take, apart from the code that needs torch."""

POOLINGS = ("mean", "last4", "dense", "cls", "aligned")
PROBES = ("knn", "linear", "attentive")
DEFAULT_PROBES = ("knn", "linear")
