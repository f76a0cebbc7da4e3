"""Features of a set of images: computing, storing and labelling them."""
