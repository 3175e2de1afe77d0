"""Errors whose message is written for the user, and shown without a traceback."""


class StrataError(Exception):
    """Something that the user can mend: a bad file, flag or model name. The message is one line."""


class RunnerError(StrataError):
    """The process that holds the model is gone."""
