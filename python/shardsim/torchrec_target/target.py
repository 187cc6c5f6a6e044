"""Answers shardsim's requests by running them on real ranks."""

import gc
import importlib
import logging
import os
import sys
import warnings
from typing import Any

from shardsim import protocol
from shardsim.calls import Name
from shardsim.libraries import too_old
from shardsim.protocol import Json
from shardsim.ranks import RankFailure, RankPools, Ranks
from shardsim.torchrec_target import support
from shardsim.torchrec_target.factory import find_factory
from shardsim.torchrec_target.recipe import Recipe, Step
from shardsim.torchrec_target.script import write_script

# Each has a variable SHARDSIM_TORCHREC_<NAME>.
_LIMITS = {"TIMEOUT": 120, "MAX_RANKS": 64, "MAX_ELEMENTS": 2**28}


class Target:
    def __init__(self) -> None:
        self._device_type = "cpu"
        self._factory: Name | None = None
        self._version = ""
        self._pools: RankPools | None = None
        self._running: tuple[Recipe, Ranks] | None = None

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
        if self._pools:
            self._pools.close()

    def _hello(self, request: Json) -> Json:
        for name in _LIMITS:
            _limit(name)
        torch, torchrec, fbgemm, rank = _import_torchrec()
        if request.get("factory"):
            self._factory = find_factory(request["factory"])
        has_cuda_kernels = getattr(fbgemm, "__variant__", "cuda") == "cuda"
        gpu_count = torch.cuda.device_count() if has_cuda_kernels else 0
        self._device_type = "cuda" if gpu_count else "cpu"
        self._version = (
            f"{torchrec.__version__} (FBGEMM {fbgemm.__version__}, torch {torch.__version__})"
        )
        # Idle ranks would keep their GPUs' memory.
        max_ranks = gpu_count or _limit("MAX_RANKS")
        self._pools = RankPools(rank.RankProgram, self._device_type, max_ranks)
        # A garbage collection in a rank would otherwise write to, and so copy, every shared page.
        gc.freeze()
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
        if self._pools is None:
            raise protocol.error("a case came before hello", "protocol")
        self._running = None
        recipe = Recipe(case, self._device_type, self._factory)
        for reason in support.obstacles(case, recipe.collections, self._device_type):
            raise protocol.unsupported(reason)
        self._running = (recipe, self._pools.take(recipe.world_size, recipe.local_world_size))
        answers = self._ask(recipe)
        types = {layout["table"]: layout["sharding_type"] for layout in answers[0]["layouts"]}
        return {
            "type": "ready",
            "own_plan": answers[0]["own_plan"],
            "differences": support.table_differences(recipe.collections, types),
            "layouts": [answer["layouts"] for answer in answers],
        }

    def _step(self, request: Json) -> Json:
        if self._running is None:
            raise protocol.error("a step came while no case was running", "protocol")
        recipe = self._running[0]
        step = recipe.next_step(request)
        if reason := support.step_obstacle(step, recipe.collections):
            raise protocol.unsupported(reason)
        return {"type": "observed", "ranks": self._ask(step)}

    def _ask(self, request: Recipe | Step) -> list[Json]:
        assert self._running
        try:
            return self._running[1].ask(request, _limit("TIMEOUT"))
        except RankFailure as failure:
            self._running = None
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
