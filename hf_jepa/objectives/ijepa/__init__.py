"""I-JEPA: predict the features of hidden parts of an image from the visible rest."""
