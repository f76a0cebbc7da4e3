"""The one trainer. It knows no method and no model, only the `Objective` interface."""
