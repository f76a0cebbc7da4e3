"""Utilities for every layer: errors, console output, the base class of settings, files and hardware detection."""
