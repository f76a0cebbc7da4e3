"""Clips from videos: decoding, choosing frames, and masks in space and time."""
