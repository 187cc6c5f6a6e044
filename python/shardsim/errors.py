"""Why the program gave no verdict. A failed check is a result, not an error."""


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
