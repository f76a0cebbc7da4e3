"""Going on with a run: where its checkpoint is, and which settings then hold."""
