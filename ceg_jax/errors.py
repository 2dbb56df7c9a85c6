"""The one error that reaches a user without a traceback."""


class UserError(Exception):
    """A mistake that the user can put right. The message names the file, the row and the cause."""


class Overlong(UserError):
    """A story that has more tokens than the model reads."""
