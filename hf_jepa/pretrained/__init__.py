"""Saved models of any kind: finding and loading them, taking their features, and writing exports."""
