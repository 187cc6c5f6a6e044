"""The error for input that cannot be carried across."""

import json


class BridgeError(ValueError):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n  {self.remedy}"


def quoted(text: object) -> str:
    """A user's name or path, on one line whatever it holds."""
    return json.dumps(str(text))


def damaged(path: object, cause: str) -> BridgeError:
    return BridgeError(
        f"cannot use the checkpoint file {quoted(path)}: {cause}",
        "Restore that file from a copy, or use another directory.",
    )
