"""Reading clips from videos: decoding, and choosing frames."""
