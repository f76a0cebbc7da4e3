"""The trainer that all methods share. It knows no method and no model, only the `Objective` interface."""
