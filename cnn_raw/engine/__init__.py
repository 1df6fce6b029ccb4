"""Training alone. Start with loop.py, then step.py."""

from cnn_raw import startup

startup.import_tensorflow()
