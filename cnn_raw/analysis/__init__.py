"""Metrics, figures, the report page, comparisons and checks. Import each from its own module."""
