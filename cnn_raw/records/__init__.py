"""The files of a run folder. Imports no TensorFlow."""
