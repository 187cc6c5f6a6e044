"""Calls with unusual buffers, and what real NCCL does with each on two ranks. It needs only torch.

Usage: nccl_cases.py CASE...   as one rank of a job, prints each case's outputs
       nccl_cases.py --record  on a machine with a GPU, prints nccl_outcomes.txt

An outcome is `raises`, `hangs`, `wrong` (other values than for plain buffers) or a checksum of the
outputs. Both ranks use one GPU, which NCCL allows if it takes them to be on different machines.
"""

import multiprocessing
import os
import sys
import tempfile
import zlib
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

REDUCING = "all_reduce reduce reduce_scatter reduce_scatter_tensor".split()
IN_PLACE = "all_reduce reduce broadcast".split()
MOVING = (
    "all_gather all_gather_into_tensor gather scatter all_to_all all_to_all_single ring".split()
)
CALLS = ["broadcast", *REDUCING, *MOVING]
LAYOUTS = "transposed strided channels_last offset".split()
DTYPES = "bool int8 int16 uint16 uint32 uint64 bfloat16 complex64 float8_e4m3fn".split()
# Each of these is a layout on one rank, and plain on the other.
ON_ONE_RANK = ["channels_last@0", "channels_last@1"]
OPERATORS = "SUM AVG PRODUCT MAX BAND BXOR PREMUL_SUM".split()
# The outputs differ from the inputs in one of these ways, which is not a matter of layout.
CHANGES = "longer flat int32 float64".split()
PROBE = ("all_to_all_single", "plain", "plain", "float32", "SUM", "2")


def layout_cases(call, layouts, rows):
    yield call, "plain", "plain", "float32", "SUM", rows
    for layout in layouts:
        yield call, layout, layout, "float32", "SUM", rows
        if call not in IN_PLACE:
            yield call, layout, "plain", "float32", "SUM", rows
            yield call, "plain", layout, "float32", "SUM", rows


def cases():
    """Each is a call, the forms of its inputs and outputs, a dtype, an operator, and how many rows
    a member's share has."""
    for call in CALLS:
        layouts = LAYOUTS + (ON_ONE_RANK if call in ("gather", "scatter") else ON_ONE_RANK[:1])
        yield from layout_cases(call, layouts, "2")
        yield from layout_cases(call, ["channels_last"], "1")
        if call in ("all_gather", "reduce_scatter"):
            yield from layout_cases(call, layouts, "uneven")
        for change in (
            [] if call in IN_PLACE else CHANGES[1:3] if call in ("ring", "all_to_all") else CHANGES
        ):
            yield call, "plain", change, "float32", "SUM", "2"
        for dtype in DTYPES:
            yield call, "plain", "plain", dtype, "SUM", "2"
    for call in "all_reduce", "reduce_scatter_tensor":
        for operator in OPERATORS[1:]:
            for dtype in "bool", "int32", "float32", "complex64":
                yield call, "plain", "plain", dtype, operator, "2"


def make(form, dtype, rows, base):
    form = form.removesuffix(f"@{dist.get_rank()}")
    shape = (2 * rows if form == "longer" else rows, 3, 2, 2)
    # Small even numbers are exact in every type, as are their sums and averages.
    values = (torch.arange(shape[0] * 12) * 5 // 3 + base + dist.get_rank()) % 4 * 2
    plain = values.view(shape).to(getattr(torch, form if form in CHANGES[2:] else dtype)).cuda()
    if form == "transposed":
        return plain.transpose(0, 1).contiguous().transpose(0, 1)
    if form == "strided":
        return torch.stack([plain, plain * 0], -1)[..., 0]
    if form == "offset":
        return torch.cat([plain * 0, plain])[rows:]
    if form == "channels_last":
        return plain.contiguous(memory_format=torch.channels_last)
    return plain.flatten() if form == "flat" else plain


def start(call, inward, outward, dtype, operator, rows):
    """Returns the outputs, which the GPU may not yet have written."""
    rank = dist.get_rank()
    shares = [2, 3] if rows == "uneven" else [int(rows)] * 2
    source = make(inward, dtype, shares[rank], 0)
    sources = [make(inward, dtype, share, base) for base, share in enumerate(shares, 1)]
    whole_source, whole = make(inward, dtype, sum(shares), 0), make(outward, dtype, sum(shares), 3)
    one, *many = (make(outward, dtype, share, 3) for share in (shares[rank], *shares))
    op = (
        dist._make_nccl_premul_sum(2.0)
        if operator == "PREMUL_SUM"
        else getattr(dist.ReduceOp, operator)
    )
    if call == "ring":
        pair = [dist.P2POp(dist.isend, source, 1 - rank), dist.P2POp(dist.irecv, one, 1 - rank)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()
        return [one]
    arguments, outputs = {
        "all_reduce": ((source, op), [source]),
        "reduce": ((source, 0, op), [] if rank else [source]),
        "broadcast": ((source, 0), [source]),
        "all_gather": ((many, source), many),
        "all_gather_into_tensor": ((whole, source), [whole]),
        "gather": ((source, None if rank else many), [] if rank else many),
        "scatter": ((one, None if rank else sources), [one]),
        "reduce_scatter": ((one, sources, op), [one]),
        "reduce_scatter_tensor": ((one, whole_source, op), [one]),
        "all_to_all": ((many, sources), many),
        "all_to_all_single": ((whole, whole_source), [whole]),
    }[call]
    getattr(dist, call)(*arguments)
    return outputs


def answer_to(case):
    """The outputs as text, or a list of the error's first line."""
    try:
        outputs = start(*case)
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error).splitlines()[:1]
    return str([each.cpu().to(torch.complex128).real.flatten().tolist() for each in outputs])


def checksum(texts):
    return f"{zlib.crc32(' '.join(texts).encode()):08x}"


def serve(store, rank, link):
    os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    while True:
        link.send(answer_to(link.recv()))


class Pair:
    def __init__(self, store):
        context = multiprocessing.get_context("fork")
        self.links, ends = zip(context.Pipe(), context.Pipe(), strict=True)
        self.ranks = [
            context.Process(target=serve, args=(store, *each)) for each in enumerate(ends)
        ]
        for rank in self.ranks:
            rank.start()

    def answers_to(self, case):
        """None for a rank that did not answer."""
        for link in self.links:
            link.send(case)
        answers, seconds = dict.fromkeys(self.links), 15
        while ready := wait([link for link in self.links if answers[link] is None], seconds):
            answers |= {link: link.recv() for link in ready}
            if None not in answers.values():
                break
            if any(isinstance(each, list) for each in answers.values()):
                seconds = 0.3
        return list(answers.values())

    def stop(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()


def record(folder):
    print(
        f"# torch {torch.__version__}, NCCL",
        ".".join(map(str, torch.cuda.nccl.version())),
        flush=True,
    )
    pair, plain = Pair(f"{folder}/store"), {}
    healthy = pair.answers_to(PROBE)
    for number, case in enumerate(cases()):
        answers = pair.answers_to(case)
        errors = [each for each in answers if isinstance(each, list)]
        is_layout = {*case[1:3]} <= {"plain", *LAYOUTS, *ON_ONE_RANK}
        if errors or None in answers:
            outcome = "raises" if errors else "hangs"
            print(*case, *errors[:1], file=sys.stderr)
        elif is_layout and plain.setdefault((case[0], *case[3:]), answers) != answers:
            outcome = "wrong"
        else:
            outcome = checksum(answers)
        print(*case, outcome, flush=True)
        # An error can leave the ranks out of step, or NCCL inside a group that never starts.
        if None in answers or len(errors) == 1 or (errors and pair.answers_to(PROBE) != healthy):
            pair.stop()
            pair = Pair(f"{folder}/store{number}")
    pair.stop()


if __name__ == "__main__":
    if sys.argv[1] == "--record":
        with tempfile.TemporaryDirectory() as temporary:
            record(temporary)
    else:
        dist.init_process_group("nccl")
        for words in sys.argv[1:]:
            answer = answer_to(words.split())
            print("raises" if isinstance(answer, list) else answer)
