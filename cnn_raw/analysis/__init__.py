"""Describing, evaluating, predicting, reporting, comparing and checking. Import each from its own module."""
