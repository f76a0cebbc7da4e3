"""Generating slots, and so images, of a class."""
