"""What can be done with a finished model: embed, evaluate, show, generate and convert."""
