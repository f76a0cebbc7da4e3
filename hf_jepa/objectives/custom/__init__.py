"""A method of the user's own, handed to `train` in Python."""
