"""The refusal that every faster way of running a network raises."""


class UnsupportedError(Exception):
    """The network or the call cannot run in this way. The message says why."""


def reason_for(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    return f"a trial raised {type(error).__name__}: {error}"
