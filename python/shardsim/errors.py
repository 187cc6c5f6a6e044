"""The package's exceptions, and their wording. A failed check is a result, not an error."""

import json


class ShardsimError(Exception):
    """Raised as it is when the program crashes, loses a rank or meets a bug of its own."""

    def __init__(
        self,
        cause: str,
        remedy: str | None = None,
        file: str | None = None,
        line: int | None = None,
    ) -> None:
        super().__init__(cause, remedy, file, line)
        self.cause = cause
        self.remedy = remedy
        self.file = file
        self.line = line

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part)
        message = f"{place}: {self.cause}" if place else self.cause
        return f"{message}\n  {self.remedy}" if self.remedy else message


class InputError(ShardsimError, ValueError):
    """The scenario, a data file or an argument is wrong: exit status 2."""


class UnavailableError(ShardsimError):
    """The machine, the build or the target lacks something: exit status 3."""


class BridgeError(ValueError):
    """A model, a plan or a checkpoint cannot be converted to or from TorchRec."""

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
