"""Convolutions as Python loops over vectors of channels, which LLVM compiles for this processor."""
