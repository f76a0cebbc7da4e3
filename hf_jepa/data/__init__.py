"""Images from wherever they are kept, to batches in a reproducible order."""
