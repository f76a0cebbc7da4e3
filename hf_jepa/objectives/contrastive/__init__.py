"""Aligning a vision encoder with a text encoder, on captions."""
