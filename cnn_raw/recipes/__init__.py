"""Recipes: a network and its settings. Only loading a recipe imports TensorFlow."""

from cnn_raw.recipes.recipe import Recipe
from cnn_raw.recipes.references import PRESETS, preset, resolve

__all__ = ["PRESETS", "Recipe", "preset", "resolve"]
