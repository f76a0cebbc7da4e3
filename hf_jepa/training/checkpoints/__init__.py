"""Checkpoints: their files, their contents, and when and where they are kept."""
