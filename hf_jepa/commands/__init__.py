"""The commands that work on a finished model: embed, evaluate, show, generate, convert and push."""
