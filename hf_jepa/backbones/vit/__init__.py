"""Our own vision transformer, for images and for video."""
