"""Encoders: their `model.*` settings, what each family can do, and how saved models are loaded and exported."""
