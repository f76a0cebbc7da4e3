"""Keeping an eye on a run: its scores, warnings, best model and report."""
