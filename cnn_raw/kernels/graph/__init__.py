"""The rewritten graph: what it computes, in which order, and as which operations of TensorFlow."""
