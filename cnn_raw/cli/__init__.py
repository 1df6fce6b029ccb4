"""What the commands share: declaring flags, and turning errors into messages. Imports no TensorFlow."""

from cnn_raw.cli.command import run
from cnn_raw.cli.flags import add_machine_flags, add_recipe_flags, add_trust_flag, recipe_changes
from cnn_raw.cli.parser import Parser, positive

__all__ = [
    "Parser", "add_machine_flags", "add_recipe_flags", "add_trust_flag", "positive", "recipe_changes", "run",
]  # fmt: skip
