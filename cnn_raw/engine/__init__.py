"""Runs a recipe: the step, the loop, devices, checkpoints and inference."""

from cnn_raw import startup

startup.import_tensorflow()
