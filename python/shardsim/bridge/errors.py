"""The error for input that cannot be carried across."""

import json

from shardsim.errors import UnavailableError


class BridgeError(ValueError):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n  {self.remedy}"


EXPECTED = (BridgeError, UnavailableError, ImportError, OSError)


def failure_of(error: Exception, missing_package_remedy: str) -> dict[str, str]:
    """The `kind`, `cause` and `remedy` that a command reports for one of EXPECTED."""
    if isinstance(error, BridgeError | UnavailableError):
        cause, remedy = error.cause, str(error.remedy)
    elif isinstance(error, ImportError):
        cause, remedy = str(error), missing_package_remedy
    else:
        cause, remedy = str(error), "Check the disk's space and permissions."
    kind = "input" if isinstance(error, BridgeError) else "environment"
    return {"kind": kind, "cause": cause, "remedy": remedy}


def quoted(text: object) -> str:
    """A user's name or path, on one line whatever it holds."""
    return json.dumps(str(text))


def damaged(path: object, cause: str) -> BridgeError:
    return BridgeError(
        f"cannot use the checkpoint file {quoted(path)}: {cause}",
        "Restore that file from a copy, or use another directory.",
    )
