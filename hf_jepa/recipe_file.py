"""Keeps `hf_jepa.recipe_file.read_recipe_file` importable for programs written against release 1.0."""

from .recipe.yaml_file import read_recipe_file as read_recipe_file
