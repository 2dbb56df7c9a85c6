"""The one error that reaches a user without a traceback."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class UserError(Exception):
    """A mistake that the user can put right. The message names the file, the row and the cause."""


class Overlong(UserError):
    """A story that has more tokens than the model reads."""


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a call that does not fit the signature a UserError. Any other TypeError stays one."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except TypeError:
            signature = inspect.signature(function)
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as mistake:
                name, known = function.__qualname__.removesuffix(".__init__"), signature.parameters
                raise UserError(f"{name}: {mistake}. It takes {', '.join(n for n in known if n != 'self')}.") from None
            raise

    return call
