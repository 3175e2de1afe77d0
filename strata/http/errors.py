"""Failures that a client is told about. Each protocol gives them its own shape."""

from strata.errors import StrataError


class ApiError(StrataError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: StrataError) -> "ApiError":
        """Any other error comes from the engine, after the request was found good."""
        return error if isinstance(error, ApiError) else cls(500, str(error))


class BadField(ApiError):
    def __init__(self, param: str, problem: str) -> None:
        super().__init__(400, f"Invalid `{param}`: {problem}.", param)


class Overflow(ApiError):
    """Clients look for this wording, and compact their history. No other error may resemble it."""

    def __init__(self, param: str, tokens: int, limit: int, exact: bool = True) -> None:
        message = (
            f"This model's maximum context length is {limit} tokens, for prompt and reply together. "
            f"However, your `{param}` resulted in {'' if exact else 'about '}{tokens} tokens."
        )
        super().__init__(400, message, param, "context_length_exceeded")
        self.tokens, self.limit = tokens, limit
