"""The schema of a run's settings, its YAML form, and the configs of other trainers."""
