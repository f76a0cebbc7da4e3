"""Whether an encoder has learned anything. Evaluators get a function from images to features."""
