"""Models as others get them: the export, its model card, and the push to the Hub."""
