"""The process group that stands in for every backend. Each method describes its call."""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardsim.protocol import Json
from shardsim.torch import buffers, frames, link, work
from shardsim.torch.buffers import Tensor
from shardsim.torch.gpu.backends import Backends, caller_is_users
from shardsim.torch.rules import MisreadError, Rules
from shardsim.torch.work import Call, Part, Used, Work

Tensors = Sequence[Tensor]
_OPERATORS = "SUM AVG PRODUCT MIN MAX BAND BOR BXOR PREMUL_SUM".split()


def _plain(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "trigger_wait"):  # The result of a functional collective.
        tensor = tensor.trigger_wait()
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        link.unsupported(f"a collective on a {type(tensor).__name__}")
    if tensor.device.type != "cpu":
        link.unsupported(f"a collective on a {tensor.device.type} tensor")
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _plain_all(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain_all(each) for each in value]
    return _plain(value) if isinstance(value, torch.Tensor) else value


class _Description:
    """Collects a call's parts and buffers, and holds them to a backend's rules."""

    def __init__(self, name: str, group: "Group", backend: str, options: Any) -> None:
        self.rules = Rules(backend, name, group.size())
        self.call = Call(name, group.identity, [])
        self.used: list[tuple[Tensor, bool]] = []
        self.member, self.size, self.is_gloo = group.rank(), group.size(), backend == "gloo"
        self._options = options

    def root(self) -> int:
        root = int(self._options.rootRank)
        self.rules.require(0 <= root < self.size, f"got root {root} in a group of {self.size}")
        self.call.details["root"] = root
        return root

    def use(self, tensor: Tensor, is_output: bool) -> Tensor:
        self.rules.require(tensor.layout == torch.strided, "takes only dense tensors")
        self.used.append((tensor, is_output))
        return self.rules.as_sent(tensor, is_output)

    def add(self, part: Part, reduces: bool = False) -> None:
        self.rules.require_one_dtype([*part.sent, *part.received])
        self.call.parts = [*self.call.parts, part]
        if not reduces:
            return
        chosen = getattr(self._options, "reduceOp", dist.ReduceOp.SUM)
        operator = next(name for name in _OPERATORS if chosen == getattr(dist.ReduceOp, name))
        self.rules.require_operator(operator, part.dtype)
        self.call.details["operator"] = operator
        if operator == "PREMUL_SUM":
            part.scale = chosen.__getstate__()[1]

    def lists(self, inputs: Tensors, outputs: Tensors, reduces: bool = False) -> None:
        """A part whose pieces are whole tensors, compared pair by pair."""
        # A backend refuses its one tensor before it can misread any in its list.
        received = [self.use(each, True) for each in outputs if reduces]
        sent = [self.use(each, False) for each in inputs]
        received += [self.use(each, True) for each in outputs if not reduces]
        part = Part([*inputs, *outputs][0].dtype, sent, received)
        part.sent_shapes = list(map(_shape_of, inputs, sent))
        part.received_shapes = list(map(_shape_of, outputs, received))
        self.add(part, reduces)
        self.call.result = [*self.call.result, *outputs]

    def own(self, tensors: Tensors) -> Tensor:
        return tensors[self.member if len(tensors) > 1 else 0]

    def copy_own_piece(self, source: Tensor, output: Tensor) -> None:
        """NCCL's root copies its own piece of a gather or a scatter by index."""

        def with_own(pieces: Sequence[Any] | None, own: Any) -> list[Any]:
            changed = list(pieces or ())
            changed[self.member if len(changed) > 1 else 0] = own
            return changed

        part = self.call.parts[0]
        part.sent = with_own(part.sent, source.detach())
        part.sent_shapes = with_own(part.sent_shapes, {"shape": list(source.shape)})
        part.received = with_own(part.received, output.detach())
        part.received_shapes = with_own(part.received_shapes, {"shape": list(output.shape)})

    def require_apart(self, inputs: Tensors, outputs: Tensors) -> None:
        """But for NCCL's in-place form, in which a member's own piece stays where it is."""
        own = [self.own(inputs), self.own(outputs)] if inputs and outputs else []
        self.rules.require_apart(inputs, outputs, own)

    def in_place(self, tensor: Tensor, sends: bool, receives: bool, reduces: bool) -> None:
        view = self.use(tensor, receives)
        if self.size == 1:
            self.used.pop()  # Alone, a rank leaves the buffer as it is.
        part = Part(tensor.dtype, [view] * sends, [view] * receives, _shape_of(tensor, view))
        self.add(part, reduces)
        self.call.result = [*self.call.result, tensor]

    def shares(self, whole: Tensor, share: Tensor, gathers: bool) -> None:
        """A part that gathers shares into one tensor, or reduces and scatters one."""
        self.rules.require_multiple(whole, share, "output" if gathers else "input")
        one, view = [self.use(share, not gathers)], self.use(whole, gathers)
        common = _shape_of(share, one[0])
        if not self.is_gloo:
            self.rules.require_one_order(*((share, whole) if gathers else (whole, share)))
        elif not gathers and not whole.is_contiguous() and buffers.is_dense(whole):
            # Gloo reduces a clone of the input as it lies in memory, and then copies a share out.
            common["order"] = _order_of(whole)
        if view.is_contiguous():
            many = list(view.view(self.size, share.numel()))
        else:
            many = list(view.tensor_split(self.size))
        sent, received = (one, many) if gathers else (many, one)
        self.require_apart(sent, received)
        self.add(Part(share.dtype, sent, received, common), not gathers)
        self.call.result = [*self.call.result, whole if gathers else share]
        if gathers and self.is_gloo:
            self.call.result = [*self.call.result[:-1], *whole.chunk(self.size)]

    def sparse_sum(self, tensor: Tensor) -> None:
        """Gloo's all_reduce of a sparse tensor, as DDP uses for sparse gradients."""
        self.rules.require(self.is_gloo, "takes only dense tensors")
        source = tensor.coalesce()
        values = source.to_dense()
        present = torch.zeros(values.shape[: source.sparse_dim()], dtype=torch.int32)
        present[tuple(source.indices())] = 1
        for each in (values, present):
            self.add(Part(each.dtype, [each], [each], {"shape": list(each.shape)}), reduces=True)
        self.rules.require(self.call.details["operator"] == "SUM", "only sums sparse tensors")

        def finish() -> None:
            indices = present.nonzero().t()
            total = torch.sparse_coo_tensor(indices, values[tuple(indices)], values.shape)
            tensor.copy_(total.coalesce())

        self.call.name, self.call.result, self.call.finish = "sparse all_reduce", [tensor], finish


def _order_of(tensor: Tensor) -> list[int]:
    """That of its axes in memory, counting only those longer than 1."""
    axes = [axis for axis in range(tensor.dim()) if tensor.shape[axis] > 1]
    return [axes.index(axis) for axis in buffers.memory_order(tensor) if axis in axes]


def _shape_of(tensor: Tensor, view: Tensor) -> Json:
    """`view` is the tensor as it is sent. Ranks must agree on that order too."""
    if view.stride() == tensor.stride():
        return {"shape": list(tensor.shape)}
    return {"shape": list(tensor.shape), "order": _order_of(tensor)}


def _shapes_of_rows(tensor: Tensor, pieces: Tensors) -> list[Json]:
    """Those of a tensor's pieces, as far as they decide where an element lands."""
    sizes, order = buffers.permutation_of(tensor)
    permuted = {"order": [0, *(axis + 1 for axis in order)]}
    return [
        {"shape": [each.numel() // math.prod(sizes), *sizes]} | permuted
        if sizes and each.numel() > 0
        else {"shape": [each.numel()]}
        for each in pieces
    ]


def _collective(name: str, arity: int) -> Callable[[Callable[..., None]], Callable[..., Any]]:
    """Makes a method of a function that describes the call from its first `arity` arguments."""

    def decorate(describe: Callable[..., None]) -> Callable[..., Any]:
        def method(self: "Group", *arguments: Any, opts: Any = None, **keywords: Any) -> Any:
            options = arguments[arity] if len(arguments) > arity else opts
            if keywords or len(arguments) > arity + 1 or len(arguments) < arity:
                link.unsupported(f"this form of ProcessGroup.{describe.__name__}")
            if options is not None and not hasattr(options, "timeout"):
                options = _options_of(options)
            description = self.described(name, describe, arguments[:arity], options)
            blocks = not getattr(options, "asyncOp", True)
            return self.issue([description.call], "", blocks, description.used)

        return method

    return decorate


def _options_of(value: Any) -> Any:
    """A group's own methods also take a bare root or operator."""
    options = dist.ReduceOptions()
    setattr(options, "rootRank" if isinstance(value, int) else "reduceOp", value)
    return options


def _only(tensors: Any) -> Any:
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        link.unsupported("a collective on several devices of one rank")
    return tensors[0]


def _list(tensors: Any) -> Tensors:
    """A list of tensors, which callers wrap in another list, or leave out."""
    inner: Tensors = _only(tensors) if tensors and isinstance(tensors[0], list) else tensors
    return inner


class Group(dist.ProcessGroup):
    def __init__(self, member: int, identity: Json, backends: Sequence[str], store: Any) -> None:
        super().__init__(member, len(identity["members"]))
        self.identity, self.backends, self._store = identity, Backends(backends, identity), store
        self._threads_identity = identity | {"key": f"{identity['key']} gloo", "has_nccl": False}
        self._name = self._description = ""
        self._batch: list[tuple[Call, Used]] | None = None
        self._batched_works: list[Work] = []

    def described(
        self, name: str, describe: Callable[..., None], arguments: Sequence[Any], options: Any
    ) -> _Description:
        if link.process.rank < 0:
            link.unsupported("a collective in a child process of a rank")
        has_complex = any(each.is_complex() for each in buffers.tensors_in(arguments))
        arguments = _plain_all(arguments)
        tensors = list(buffers.tensors_in(arguments))
        accepted, errors = [], []
        backends = self.backends.choose(name, tensors)
        for backend in backends:
            description = _Description(name, self, backend, options)
            try:
                with buffers.unobserved():
                    describe(description, *arguments)
                if has_complex:
                    description.rules.require_complex_support(
                        description.call.details.get("operator")
                    )
                accepted.append(description)
            except (RuntimeError, MisreadError) as error:
                errors.append(error)
        if not accepted and isinstance(errors[0], MisreadError):
            link.fail("shape-invariants", str(errors[0]))
        if not accepted:
            raise errors[0]
        # The backends also order a pair's calls, and the elements of a view, differently.
        depends_on_device = len(backends) > 1 and (
            errors or name in ("send", "recv") or not all(each.is_contiguous() for each in tensors)
        )
        if depends_on_device and caller_is_users():
            message = (
                f"called {name} on a tensor that may be on the host or on a GPU, and gloo and NCCL "
                "treat this call differently. Say which with .cpu() or .cuda(), or give the group "
                "one backend"
            )
            link.stop({"unchecked": "unknown-device", "message": message})
        call = accepted[0].call
        if len(backends) < len(self.backends.all()):
            call.details["backend"] = backends[0]
            if backends == ["gloo"]:  # Neither a barrier nor the GPU need wait for it.
                call.group = self.identity | {"has_nccl": False}
        # A thread's objects, as of an asynchronous save, go by gloo while NCCL's calls go on.
        is_main = threading.current_thread() is threading.main_thread()
        if (
            len(backends) > 1
            and not is_main
            and frames.sends_objects(frames.stack_of(sys._getframe()))
        ):
            call.group = self._threads_identity
        return accepted[0]

    def issue(self, calls: Sequence[Call], lane: str, blocks: bool, used: Used) -> Work:
        """Calls on one lane of a group run in order."""
        link.require_unmuted()
        if "peer" in calls[0].details:
            link.process.counts["pairwise_calls"] += 1
        else:
            link.process.positions[calls[0].group["key"]] += 1
        issued = Work(calls, lane, blocks, used)
        if "peer" in calls[0].details and not calls[0].group["has_nccl"]:
            issued = work.GlooPairWork(issued, calls[0].name)
        if self._batch is not None:
            self._batched_works.append(issued)
        return issued

    def meet(self, name: str, setting: str = "") -> None:
        self.issue([Call(name, self.identity, details={"setting": setting})], "", True, [])

    def meet_first(self, name: str, setting: str) -> None:
        """The call that makes the group."""
        self.meet(name, setting)
        if len(self.backends.named) > 1:
            self.issue([Call(name, self._threads_identity)], "", True, [])

    @_collective("all_reduce", 1)
    def allreduce(call: Any, tensors: Tensors) -> None:
        if _only(tensors).is_sparse:
            call.sparse_sum(_only(tensors))
        else:
            call.in_place(_only(tensors), sends=True, receives=True, reduces=True)

    @_collective("all_reduce_coalesced", 1)
    def allreduce_coalesced(call: Any, tensors: Tensors) -> None:
        call.rules.require_one_dtype(tensors)
        for tensor in tensors:
            call.in_place(tensor, sends=True, receives=True, reduces=True)

    @_collective("reduce", 1)
    def reduce(call: Any, tensors: Tensors) -> None:
        if call.is_gloo and call.size > 1:
            link.process.notes.add(
                "later uses of a reduce's input, which gloo overwrites on every rank"
            )
        call.in_place(_only(tensors), sends=True, receives=call.root() == call.member, reduces=True)

    @_collective("broadcast", 1)
    def broadcast(call: Any, tensors: Tensors) -> None:
        is_root = call.root() == call.member
        call.in_place(_only(tensors), sends=is_root, receives=not is_root, reduces=False)

    @_collective("all_gather", 2)
    def allgather(call: Any, outputs: Any, inputs: Tensors) -> None:
        call.rules.require_list(_list(outputs), "output")
        if call.is_gloo:
            call.rules.require_one_shape([_only(inputs), *_list(outputs)])
        call.require_apart([_only(inputs)], _list(outputs))
        is_uneven = len({each.shape for each in _list(outputs)}) > 1
        if is_uneven:
            call.rules.take_lists_uncopied()
        call.lists([_only(inputs)], _list(outputs))
        if is_uneven:
            return
        # NCCL copies into the outputs after it has gathered, in the order of their indexes.
        part = call.call.parts[0]
        part.sent, part.sent_shapes = [_only(inputs).detach()], [{"shape": _only(inputs).shape}]

    @_collective("all_gather_coalesced", 2)
    def allgather_coalesced(call: Any, outputs: Sequence[Tensors], inputs: Tensors) -> None:
        call.rules.require(call.is_gloo, "does not exist")
        call.rules.require_list(outputs, "lists of output")
        call.rules.require({len(each) for each in outputs} == {len(inputs)}, "got uneven lists")
        for index, tensor in enumerate(inputs):
            call.rules.require_one_shape([tensor, *(each[index] for each in outputs)])
            call.lists([tensor], [each[index] for each in outputs])

    @_collective("all_gather_into_tensor", 2)
    def all_gather_single(call: Any, output: Tensor, share: Tensor) -> None:
        call.shares(output, share, gathers=True)

    @_collective("all_gather_into_tensor", 2)
    def all_gather_single_coalesced(call: Any, outputs: Tensors, shares: Tensors) -> None:
        for output, share in zip(outputs, shares, strict=True):
            call.shares(output, share, gathers=True)

    @_collective("reduce_scatter", 2)
    def reduce_scatter(call: Any, outputs: Tensors, inputs: Any) -> None:
        call.rules.require_list(_list(inputs), "input")
        call.require_apart(_list(inputs), [_only(outputs)])
        if not call.is_gloo and len({each.shape for each in _list(inputs)}) > 1:
            call.rules.take_lists_uncopied()
        call.lists(_list(inputs), [_only(outputs)], reduces=True)

    @_collective("reduce_scatter_tensor", 2)
    def reduce_scatter_single(call: Any, share: Tensor, whole: Tensor) -> None:
        call.shares(whole, share, gathers=False)

    @_collective("reduce_scatter_tensor", 2)
    def reduce_scatter_single_coalesced(call: Any, shares: Tensors, wholes: Tensors) -> None:
        for share, whole in zip(shares, wholes, strict=True):
            call.shares(whole, share, gathers=False)

    @_collective("gather", 2)
    def gather(call: Any, outputs: Any, inputs: Tensors) -> None:
        outputs = _list(outputs) if call.root() == call.member else []
        if call.root() == call.member:
            call.rules.require_list(outputs, "output")
        call.rules.require_one_shape([_only(inputs), *outputs])
        call.require_apart([_only(inputs)], outputs)
        call.lists([_only(inputs)], outputs)
        if outputs and not call.is_gloo:
            call.copy_own_piece(_only(inputs), call.own(outputs))

    @_collective("gather_into_tensor", 2)
    def gather_single(call: Any, output: Tensor, share: Tensor) -> None:
        if call.root() == call.member:
            call.rules.require(
                output.numel() == call.size * share.numel(),
                f"got an output of {buffers.describe(output)} for {buffers.describe(share)}",
            )
            call.rules.require(output.is_contiguous(), "needs a contiguous output")
            call.lists([share], list(output.view(call.size, *share.shape)))
        else:
            call.lists([share], [])

    @_collective("scatter", 2)
    def scatter(call: Any, outputs: Tensors, inputs: Any) -> None:
        inputs = _list(inputs) if call.root() == call.member else []
        if call.root() == call.member:
            call.rules.require_list(inputs, "input")
        call.rules.require_one_shape([_only(outputs), *inputs])
        call.require_apart(inputs, [_only(outputs)])
        call.lists(inputs, [_only(outputs)])
        if inputs and not call.is_gloo:
            call.copy_own_piece(call.own(inputs), _only(outputs))

    @_collective("all_to_all", 2)
    def alltoall(call: Any, outputs: Tensors, inputs: Tensors) -> None:
        call.rules.require_list(inputs, "input")
        call.rules.require_list(outputs, "output")
        if call.is_gloo:
            call.rules.require_one_shape([*inputs, *outputs])
        call.rules.require_apart(inputs, outputs)
        call.lists(inputs, outputs)

    @_collective("all_to_all_single", 4)
    def all_to_all_single(
        call: Any, output: Tensor, source: Tensor, output_sizes: Any, input_sizes: Any
    ) -> None:
        call.rules.require_apart([source], [output])
        sent = call.rules.split(call.use(source, False), input_sizes, "input")
        received = call.rules.split(call.use(output, True), output_sizes, "output")
        shapes = _shapes_of_rows(source, sent), _shapes_of_rows(output, received)
        call.add(Part(source.dtype, sent, received, None, *shapes))
        call.call.result = [output]

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None, timeout: object = None) -> Work:
        blocks = not getattr(opts, "asyncOp", True)
        issued = self.issue([Call("barrier", self.identity)], "", blocks, [])
        if blocks:
            # On both backends a barrier ends after the group's earlier collectives.
            work.wait_for_all(lambda group: group is self.identity)
        return issued

    def monitored_barrier(self, timeout: object = None, wait_all_ranks: bool = False) -> None:
        if "gloo" not in self.backends.all():
            Rules("nccl", "monitored_barrier", self.size()).refuse("does not exist")
        self.meet("monitored_barrier")

    def _pairwise(self, name: str, tensors: Tensors, peer: int, tag: int) -> Work | None:
        def describe(call: _Description, tensor: Tensor) -> None:
            call.rules.require(peer < self.size(), f"got peer {peer} in a group of {self.size()}")
            call.rules.require(peer >= 0 or call.is_gloo, "needs a source")
            call.rules.require(tag >= 0, "needs a tag that is not negative")
            call.rules.require(
                peer != self.rank() or (self._batch is not None and not call.is_gloo),
                "cannot pair a rank with itself",
            )
            call.lists([tensor] * (name == "send"), [tensor] * (name == "recv"))
            call.call.details |= {"peer": peer, "tag": tag if call.is_gloo else 0}

        description = self.described(name, describe, [_only(tensors)], None)
        call = description.call
        # A barrier does not wait for it.
        call.group = call.group | {
            "has_nccl": "nccl" in self.backends.all() and call.group["has_nccl"]
        }
        if description.is_gloo:
            return self.issue([call], f"{name} {peer}, tag {tag}", False, description.used)
        # NCCL ignores tags, and runs a pair's calls in order unless they are in one batch.
        if self._batch is None:
            return self.issue([call], f"peer {peer}", False, description.used)
        self._batch.append((call, description.used))
        return None

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._pairwise("send", tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._pairwise("recv", tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work | None:
        return self._pairwise("recv", tensors, -1, tag)

    def _start_coalescing(self, device: object = None) -> None:
        self._batch, self._batched_works = [], []

    def end_batch(self) -> list[Work]:
        if self._batch:
            used = [each for _, some in self._batch for each in some]
            self.issue([call for call, _ in self._batch], "", False, used)
        works, self._batch, self._batched_works = self._batched_works, None, []
        return works

    def _end_coalescing(self, device: object = None) -> Any:
        return work.Works(self.end_batch())

    # The rest is what PyTorch would otherwise ask of a backend.

    def getBackendName(self) -> str:
        return "shardsim"  # DDP would look for a real backend behind "gloo" or "nccl".

    def name(self) -> str:
        return self.backends.all()[0] if frames.caller_is_users() else "gloo"

    _get_backend_name = name

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]

    @property
    def group_name(self) -> str:
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: object) -> None:
        pass

    def _get_sequence_number_for_group(self) -> int:
        return 0

    def _set_sequence_number_for_group(self) -> None:
        pass
