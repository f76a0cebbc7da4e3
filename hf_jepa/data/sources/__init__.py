"""Data sources: folders, archives, tables and data sets, each opened as a `Source`."""
