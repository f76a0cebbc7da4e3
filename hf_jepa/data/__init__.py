"""Data loading: from stored images and videos to batches in a reproducible order."""
