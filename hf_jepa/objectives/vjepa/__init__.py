"""V-JEPA: predict the features of hidden tubes of a video from the visible rest."""
