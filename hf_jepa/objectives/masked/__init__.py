"""What I-JEPA and V-JEPA share: predicting an averaged encoder's features of hidden tokens."""
