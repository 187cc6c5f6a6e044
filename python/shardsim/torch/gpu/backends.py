"""Chooses a call's backend by its tensors' devices, and holds those devices to NCCL's rules."""

import sys
from collections.abc import Sequence

from shardsim.protocol import Json
from shardsim.torch import frames, link
from shardsim.torch.buffers import Tensor
from shardsim.torch.gpu import devices, places, visible
from shardsim.torch.rules import Rules

_PASSING_ON = (
    *places.PASSIVE,
    "c10d",
    "torch/_library/autograd.py",
    "torch/_ops.py",
    "torch/distributed/_functional_collectives.py",
    "torch/utils/_device.py",
)
_HOST_REMEDY = "Move it with .cuda(), or give the group gloo too, as with cpu:gloo,cuda:nccl"
_GPU_REMEDY = (
    "Call torch.cuda.set_device(LOCAL_RANK) first and name no other GPU, or pass "
    "--ranks-per-host 1 if each process will see only its own."
)


def caller_is_users() -> bool:
    """A library chooses its calls to suit its own tensors, so either backend may take those."""
    return frames.caller_is_users(through=_PASSING_ON)


class Backends:
    """Those of one group."""

    def __init__(self, named: Sequence[str], identity: Json) -> None:
        """`named` has a backend for each kind of device, or none if the script gave none."""
        self.named, self._identity = named, identity
        self._claimed_places: set[str] = set()

    def all(self) -> Sequence[str]:
        """Without a name, PyTorch takes NCCL alone on a machine with GPUs."""
        if self.named or devices.is_asked_for():
            return self.named or ["nccl"]
        link.process.notes.add(
            "NCCL's rules, for calls before any use of CUDA: a group that names no backend has "
            "NCCL alone on a machine with GPUs"
        )
        return ["gloo"]

    def choose(self, name: str, tensors: Sequence[Tensor]) -> Sequence[str]:
        """Gives both backends where the tensors' device is unknown."""
        if self.named and "nccl" not in self.named:
            return self.named
        tensors = places.functional_inputs.get() or tensors
        found = {places.place_of(x) if devices.is_asked_for() else "cpu" for x in tensors}
        gpus = found - {"", "cpu"}
        is_on_host = "cpu" in found and caller_is_users()
        if is_on_host and gpus:
            self._refuse(name, "got tensors on both the host and a GPU")
        if is_on_host and "gloo" not in self.named:
            self._refuse_host_tensor(name)
        if not gpus and self.all() != ["nccl"]:
            return ["gloo"] if is_on_host else self.all()
        if "" in found and not gpus and frames.sends_objects(frames.stack_of(sys._getframe())):
            gpus = {devices.current_place()}  # Objects go by it, unless the call names a GPU.
        elif "" in found and self.all() == ["nccl"] and caller_is_users():
            link.note_doubt(name, "tensors on a GPU, as NCCL needs")
        if devices.is_gpu_named():
            for place in gpus or devices.only_place():
                self._claim_gpu(name, place)
        return ["nccl"]

    def claim_named_gpu(self, name: str, gpu: object) -> None:
        """For a call that takes a device in place of a tensor: a stand-in, or None."""
        if gpu and "nccl" in self.all() and caller_is_users():
            self._claim_gpu(name, devices.place_of(gpu))

    def _refuse(self, name: str, problem: str) -> None:
        Rules("nccl", name, len(self._identity["members"])).refuse(problem)

    def _refuse_host_tensor(self, name: str) -> None:
        """A script that never names a GPU is one for the CPU, tried under NCCL's other rules."""
        if devices.is_gpu_named():
            self._refuse(name, f"got a tensor on the host. {_HOST_REMEDY}")
        problem = f"gave {name} a tensor on the host, which NCCL refuses. {_HOST_REMEDY}."
        place = frames.here()
        devices.at_first_gpu(lambda: link.find("shape-invariants", problem, place=place))
        if self.named:
            link.find("", problem, warning="host-tensor")

    def _claim_gpu(self, name: str, place: str) -> None:
        """NCCL refuses two members on one GPU."""
        if place in self._claimed_places:
            return
        self._claimed_places.add(place)
        host = link.process.rank // visible.ranks_per_host()
        gpu = visible.name_on_host(devices.index_in(place) or 0)
        problem = f"used GPU {gpu} as another member on the same host did, which NCCL refuses"
        # Without --ranks-per-host, the script may be one for a launcher that hides the other GPUs.
        kind = {} if link.process.settings["gpus_per_host"] else {"warning": "shared-gpu"}
        # A rank that sees one GPU leaves a library no choice.
        if place == devices.UNSEEN and visible.device_count() > 1:
            problem += ", unless an installed library would have chosen the GPU"
            hosts = [each // visible.ranks_per_host() for each in self._identity["members"]]
            if not kind and hosts.count(host) > 1:
                message = (
                    f"called {name} on a GPU that it did not choose. That is GPU {gpu} on every "
                    f"rank, which NCCL refuses, unless an installed library chooses. {_GPU_REMEDY}"
                )
                link.stop({"unchecked": "unknown-device", "message": message})
        resource = f"{self._identity['key']} host {host} GPU {gpu}"
        link.find("shape-invariants", f"{problem}. {_GPU_REMEDY}", if_shared=resource, **kind)
