"""The error that a user can fix."""


class UserError(ValueError):
    """A mistake in a flag, path or file. The message names the cause and the remedy."""
