"""Loops over vectors of channels, written in Python, which LLVM compiles for this processor."""
