"""The encoders that a run can build and train: their settings, and a wrapper for each family."""
