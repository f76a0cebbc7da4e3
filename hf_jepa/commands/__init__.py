"""What can be done with a finished model: embed, evaluate and show."""
