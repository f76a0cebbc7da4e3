"""The places that images are kept in, each opened as a `Source`."""
