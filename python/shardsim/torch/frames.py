"""Finds the user's own line in a stack, and describes errors by it."""

import ast
import functools
import itertools
import linecache
import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

from shardsim.protocol import Json
from shardsim.torch import faults

Frame = tuple[str, int, str]  # The file, the line and the qualified name.

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SERVER = os.path.join(os.path.dirname(__file__), "server.py")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_SITES = tuple(
    os.path.join(folder, "") for folder in (*site.getsitepackages(), site.getusersitepackages())
)
_SITE_NAME = re.compile(r"/(?:site|dist)-packages/([^/.]+)")
# These frames are on the way to nearly every call, and say nothing about it.
_WRAPPERS = re.compile(
    r"/torch/(nn/modules/module|overrides|_ops|_compile|_tensor|autograd/(graph|function)"
    r"|_dynamo/.*|utils/_contextlib|distributed/(c10d_)?logger)\.py$|/torchrec/.*logg\w+\.py$"
)
_MOST_CALLERS = 2
_MOST_MESSAGE_CHARACTERS = 1500

_gpu_words = ["cuda", "nvidia", "cudnn", "cublas", "triton", r"\bgpus?\b", r"\baccelerator"]
_program_folders: list[str] = []
_first_folder = ""


def name_files_from(folder: str) -> None:
    global _first_folder
    _first_folder = folder


def count_as_users(folder: str) -> None:
    """For a module that is run with -m, which may itself be installed."""
    _program_folders.append(folder)
    is_users.cache_clear()


def expect_a_gpu() -> None:
    """From now on, what the CPU lacks is no fault of the script's either."""
    _gpu_words.extend(["_for_cpu", "'CPU' backend", "not implemented for '", r"on[ -](the )?CPU"])


@functools.cache
def is_users(file: str) -> bool:
    if file.startswith(tuple(_program_folders)):
        return True
    return not (file.startswith(("<", _OWN, _STANDARD, *_SITES)) or _SITE_NAME.search(file))


def is_standard(file: str) -> bool:
    return file.startswith(("<", _STANDARD)) and not _SITE_NAME.search(file)


def caller_is_users(through: tuple[str, ...] = (), or_in: str | None = None) -> bool:
    """Whether the nearest caller outside this package is the user's code.

    Files whose paths have one of `through` are skipped too, and one that ends in `or_in` counts.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_OWN) and not any(part in file for part in through):
            return is_users(file) or (or_in is not None and file.endswith(or_in))
        frame = frame.f_back
    return False


def stack_of(frame: FrameType | None) -> tuple[Frame, ...]:
    """Innermost first."""
    frames = []
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname))
        frame = frame.f_back
    return tuple(frames)


def thread_is_users() -> bool:
    """Whether the thread entered the user's code before any library's."""
    files = [file for file, _, _ in stack_of(sys._getframe()) if not is_standard(file)]
    return any(map(is_users, [file for file in files if not file.startswith(_OWN)][-1:]))


def sends_objects(stack: tuple[Frame, ...]) -> bool:
    return any(
        function.endswith(("_object", "_object_list")) and file.endswith("_c10d.py")
        for file, _, function in stack
    )


def here() -> Json:
    return place_of(stack_of(sys._getframe(1)))


def _short(file: str, line: int) -> str:
    return f"{file.removeprefix(_first_folder + os.sep)}:{line}"


def _library_calls(frames: Iterable[Frame]) -> list[str]:
    names = []
    for file, _, name in frames:
        package = _SITE_NAME.search(file)
        if package and not file.startswith(_OWN) and not _WRAPPERS.search(file):
            names.append(f"{package[1]}'s {name}")
    return [name for name in dict.fromkeys(names) if "<locals>" not in name]


@functools.lru_cache(maxsize=4096)
def place_of(stack: tuple[Frame, ...]) -> Json:
    """The innermost frame of the user's, with its callers and the library calls beneath it."""
    # What lies beneath the fork is not the script's.
    stack = tuple(itertools.takewhile(lambda frame: frame[0] != _SERVER, stack))
    users = [index for index, frame in enumerate(stack) if is_users(frame[0])]
    # A library's own thread has no frame of the user's.
    users = users or [i for i, frame in enumerate(stack) if _library_calls([frame])][-1:]
    if not users:
        return {"file": "", "line": 0, "function": "", "text": ""}
    file, line, name = stack[users[0]]
    function = name.rpartition(".")[2]
    source = linecache.getline(file, line).strip()
    text = _short(file, line) + ("" if function == "<module>" else f" in {function}")
    text += f": {source[:200]}" if source else ""
    beneath = _library_calls(stack[: users[0]])
    if len(beneath) > 1 or (beneath and beneath[0].rpartition(" ")[2] not in source):
        inner = [each for each in beneath[:-1] if not each.startswith("torch's")] or beneath
        text += "\n    through " + ", then ".join(dict.fromkeys([beneath[-1], inner[0]]))
    if callers := users[1 : 1 + _MOST_CALLERS]:
        text += "\n    called from " + ", from ".join(_short(*stack[i][:2]) for i in callers)
    return {"file": file, "line": line, "function": function, "text": text}


def place_of_error(error: BaseException) -> Json:
    frames = [
        (frame.f_code.co_filename, line, frame.f_code.co_qualname)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append((error.filename, error.lineno, "<module>"))
    return place_of(tuple(reversed(frames)))


def summary_of(error: BaseException) -> str:
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    text = text.strip().partition("\nException raised from ")[0][:_MOST_MESSAGE_CHARACTERS]
    return type(error).__name__ + (f": {text}" if text else "")


def stop_for(error: BaseException) -> Json:
    """Why a rank ends with this error: the check that it fails, or what cannot be answered."""
    place, summary, known = place_of_error(error), summary_of(error), faults.note_for(error)
    stop = {"check": "rank-error", "message": f"raised {summary}{known}", "place": place}
    if check := getattr(error, "failed_check", None):
        return stop | {"check": check, "message": f"failed: {error}"}
    if isinstance(error, MemoryError) or "can't allocate memory" in summary:
        message = f"ran out of memory ({summary}). Use smaller sizes or fewer ranks."
        return stop | {"unchecked": "memory", "message": message}
    if "No backend type associated" in summary or "Could not find a backend" in summary:
        message = f"made a call that launch does not simulate ({summary})"
        return stop | {"unchecked": "unsupported-call", "message": message}
    asserted = place["text"].partition(": ")[2] if isinstance(error, AssertionError) else ""
    asserted = asserted.replace(".cuda(", "(")  # A move works here too.
    # A known fault is about the CPU only if its name says so.
    clues = known.partition(". ")[0] or f"{summary} {asserted.splitlines()[:1]}"
    is_about_a_gpu = re.search("|".join(_gpu_words), clues, re.I)
    if is_about_a_gpu and not isinstance(error, OSError | LookupError | NameError):
        message = f"needed a GPU, and ranks compute on the CPU ({summary.partition('. ')[0]})"
        return stop | {"unchecked": "needs-gpu", "message": message + known}
    return stop


@functools.cache
def _swallowing_lines(file: str) -> frozenset[int]:
    """The lines of each `except` block that neither raises nor exits."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return frozenset()
    return frozenset(
        line
        for node in ast.walk(tree)
        if isinstance(node, ast.ExceptHandler)
        and not re.search(r"\braise\b|exit\(", ast.unparse(node))
        for line in range(node.lineno, (node.end_lineno or 0) + 1)
    )


def error_in_flight() -> Json | None:
    """The error that will end this thread once a `finally` or the like is done, if there is one.

    A collective in such a block hangs or mismatches, and that is the error's echo.
    """
    error = sys.exc_info()[1]
    if error is None or error.__traceback__ is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return None
    frame = error.__traceback__.tb_frame
    if frame.f_lineno in _swallowing_lines(frame.f_code.co_filename):
        return None
    return stop_for(error)


def place_in_dump(dump: str) -> Json:
    """From what faulthandler wrote. The main thread comes last, unless another one crashed."""
    threads = dump.split("\n\n")[::-1]
    stacks = [
        tuple(
            (file, int(line), name)
            for file, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', _unescaped(text))
        )
        for text in sorted(threads, key=lambda text: "Current thread" not in text)
    ]
    stacks.sort(key=lambda stack: not any(is_users(frame[0]) for frame in stack))
    place = dict(place_of(stacks[0]))
    lines = [f"\n      {_short(file, line)} in {name}" for file, line, name in stacks[0][:8]]
    if stacks[0] and not is_users(stacks[0][0][0]):
        place["text"] += "\n    innermost frames:" + "".join(x for x in lines if _OWN not in x)
    return place


def _unescaped(text: str) -> str:
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda found: chr(int(found[found.lastindex or 1], 16)), text)
