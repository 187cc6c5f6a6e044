"""Answers shardsim's requests by running them on TorchRec: under `launch`, or on GPUs."""

import contextlib
import gc
import importlib
import logging
import os
import sys
import warnings
from typing import Any

from shardsim import protocol, warm
from shardsim.calls import Name
from shardsim.libraries import too_old
from shardsim.protocol import Json
from shardsim.ranks import RankFailure, Ranks
from shardsim.torchrec_target import support
from shardsim.torchrec_target.factory import find_factory
from shardsim.torchrec_target.job import Job
from shardsim.torchrec_target.recipe import Recipe, Step
from shardsim.torchrec_target.script import write_script

# Each has a variable SHARDSIM_TORCHREC_<NAME>.
_LIMITS = {"TIMEOUT": 120, "MAX_ELEMENTS": 2**28}
# Cases of one shape share their ranks, until new ones end whatever those have leaked.
_MOST_USES = 25


class Target:
    def __init__(self, program: str) -> None:
        """`program` is shardsim's own."""
        self._program, self._exits = program, contextlib.ExitStack()
        self._device_type = "cpu"
        self._factory: Name | None = None
        self._version = ""
        self._recipe: Recipe | None = None
        self._ranks: Job | Ranks | None = None
        self._shape, self._use_count = (0, 0), 0

    def answer(self, request: Json) -> Json:
        match request["type"]:
            case "hello":
                return self._hello(request)
            case "case":
                return self._case(request)
            case "step":
                return self._step(request)
            case "script":
                recipe = Recipe(request["case"], self._device_type, self._factory)
                text = write_script(recipe, request["steps"], request["finding"], self._version)
                return {"type": "script", "suffix": ".py", "text": text}
        raise protocol.error(f"unknown request {request['type']!r}", "protocol")

    def close(self) -> None:
        self._end_ranks()
        self._exits.close()

    def _end_ranks(self) -> None:
        ranks, self._ranks, self._recipe = self._ranks, None, None
        if ranks:
            ranks.close()

    def _hello(self, request: Json) -> Json:
        for name in _LIMITS:
            _limit(name)
        torch, torchrec, fbgemm, _ = _import_torchrec()
        if request.get("factory"):
            self._factory = find_factory(request["factory"])
        has_cuda_kernels = getattr(fbgemm, "__variant__", "cuda") == "cuda"
        gpu_count = torch.cuda.device_count() if has_cuda_kernels else 0
        self._device_type = "cuda" if gpu_count else "cpu"
        self._version = (
            f"{torchrec.__version__} (FBGEMM {fbgemm.__version__}, torch {torch.__version__})"
        )
        # A garbage collection in a rank would otherwise write to, and so copy, every shared page.
        gc.freeze()
        if not gpu_count:
            os.environ["SHARDSIM_PYTHON"] = self._exits.enter_context(warm.forked())
        return {
            "type": "hello",
            "protocol": protocol.VERSION,
            "name": "torchrec",
            "version": self._version,
            "device": self._device_type,
            "supports": support.supports(gpu_count, _limit("MAX_ELEMENTS")),
            "observes": ["layouts", "state", "remapped", "residents"],
            "differences": support.differences(self._device_type),
            "scripts": True,
        }

    def _case(self, case: Json) -> Json:
        if not self._version:
            raise protocol.error("a case came before hello", "protocol")
        self._recipe = None
        recipe = Recipe(case, self._device_type, self._factory)
        for reason in support.obstacles(case, recipe.collections, self._device_type):
            raise protocol.unsupported(reason)
        shape = (recipe.world_size, recipe.local_world_size)
        if not self._ranks or shape != self._shape or self._use_count == _MOST_USES:
            self._end_ranks()
            self._ranks, self._shape, self._use_count = self._start(*shape), shape, 0
        self._recipe, self._use_count = recipe, self._use_count + 1
        answers = self._ask(recipe)
        types = {layout["table"]: layout["sharding_type"] for layout in answers[0]["layouts"]}
        return {
            "type": "ready",
            "own_plan": answers[0]["own_plan"],
            "differences": support.table_differences(recipe.collections, types),
            "layouts": [answer["layouts"] for answer in answers],
        }

    def _start(self, world_size: int, local_world_size: int) -> Job | Ranks:
        if self._device_type == "cpu":
            launch = [self._program, "launch", f"--timeout={_limit('TIMEOUT')}"]
            return Job(launch, world_size, local_world_size)
        from shardsim.torchrec_target.rank import RankProgram

        return Ranks(RankProgram, world_size, local_world_size, self._device_type)

    def _step(self, request: Json) -> Json:
        if (recipe := self._recipe) is None:
            raise protocol.error("a step came while no case was running", "protocol")
        step = recipe.next_step(request)
        if reason := support.step_obstacle(step, recipe.collections):
            raise protocol.unsupported(reason)
        return {"type": "observed", "ranks": self._ask(step)}

    def _ask(self, request: Recipe | Step) -> list[Json]:
        ranks = self._ranks
        assert ranks
        try:
            if isinstance(ranks, Job):
                return ranks.ask(request)
            return ranks.ask(request, _limit("TIMEOUT"))
        except RankFailure as failure:
            self._end_ranks()
            raise protocol.error(failure.message, failure.kind, failure.ranks) from failure


def _limit(name: str) -> int:
    variable = f"SHARDSIM_TORCHREC_{name}"
    text = os.environ.get(variable, str(_LIMITS[name]))
    if not text.isdecimal() or int(text) == 0:
        raise protocol.error(f"{variable} must be a whole number above 0, not {text!r}", "limit")
    return int(text)


def _import_torchrec() -> list[Any]:
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = "1"
    # Counts GPUs without starting CUDA, which forked ranks could then not use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # TorchRec logs and warns about every table of every case.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    modules = []
    for name in ("torch", "torchrec", "fbgemm_gpu", "shardsim.torchrec_target.rank"):
        try:
            modules.append(importlib.import_module(name))
        except Exception as cause:
            raise protocol.unavailable(
                f"{sys.executable} cannot import TorchRec: {cause}. Set SHARDSIM_PYTHON to a "
                "Python that has it, or install the extra shardsim[torchrec]"
            ) from cause
        if reason := too_old("torchrec"):
            raise protocol.unavailable(f"{reason}. Upgrade it, or set SHARDSIM_PYTHON to another")
    return modules
