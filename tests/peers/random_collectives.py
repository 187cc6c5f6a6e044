"""A seeded program of collectives, which prints what each gave. It needs only torch.

Usage: random_collectives.py FIRST_SEED COUNT [MISTAKE]

All ranks draw the same program. With a mistake, one rank departs from it in one step.
"""

import math
import random
import sys

import torch
import torch.distributed as dist

DTYPES = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64".split()
REDUCING = "all_reduce all_reduce_coalesced reduce reduce_scatter reduce_scatter_tensor".split()
ROOTED = ["reduce", "broadcast", "gather", "scatter"]
CALLS = [
    *REDUCING,
    *ROOTED[1:],
    *"all_gather all_gather_into_tensor all_to_all all_to_all_single ring object barrier".split(),
]
WITH_TENSORS = CALLS[:-2]
# The calls that each mistake can be made in, and the checks that may catch it.
MISTAKES = {
    "skip": (CALLS, ["collective-match", "no-deadlock"]),
    "repeat": (CALLS, ["collective-match", "no-deadlock"]),
    "operation": (WITH_TENSORS, ["collective-match", "no-deadlock"]),
    "dtype": (WITH_TENSORS, ["collective-match"]),
    "shape": (WITH_TENSORS, ["collective-match"]),
    "operator": (REDUCING, ["collective-match"]),
    "root": (ROOTED, ["collective-match"]),
    "split": (["all_to_all_single"], ["collective-match"]),
    "group": (CALLS, ["collective-match", "no-deadlock"]),
    "early read": (["all_reduce", "all_gather", "all_to_all", "ring"], ["happens-before"]),
    "early write": (["all_gather_into_tensor", "gather", "reduce", "ring"], ["happens-before"]),
    "stride": (["all_reduce", "broadcast", "reduce"], ["shape-invariants"]),
    "raise": (CALLS, ["rank-error"]),
}


class Step:
    def __init__(self, draw, calls, groups):
        self.call, (self.members, self.group) = draw.choice(calls), draw.choice(groups)
        self.dtype = getattr(torch, draw.choice(DTYPES))
        self.shape = [draw.choice([0, 1, 2, 2, 3, 5]) for _ in range(draw.randint(1, 3))]
        # Gloo adds the bytes of bools, and an average of three is rounded in its own order.
        operators = ["MIN", "MAX", "PRODUCT"] + ["SUM"] * 3 * (self.dtype != torch.bool)
        if not self.dtype.is_floating_point:
            operators += ["BAND", "BOR", "BXOR"]
        elif len(self.members) != 3:
            operators.append("AVG")
        self.operator, self.root = draw.choice(operators), draw.choice(self.members)
        self.counts = [[draw.randint(0, 3) for _ in self.members] for _ in self.members]
        self.is_async, self.is_transposed = draw.random() < 0.5, draw.random() < 0.2
        self.is_strided, self.seed = False, draw.getrandbits(32)

    def tensor(self, rows=None):
        shape = [self.shape[0] if rows is None else rows, *self.shape[1:]]
        values = [self.values.randint(-2, 3) for _ in range(math.prod(shape))]
        tensor = torch.tensor(values).view(shape).to(self.dtype)
        if self.is_strided:
            return torch.stack([tensor, tensor], -1)[..., 0]
        if self.is_transposed and self.call in ("all_reduce", "broadcast", "all_gather", "gather"):
            return tensor.transpose(0, -1).contiguous().transpose(0, -1)
        return tensor

    def start(self):
        """Returns the handles, the inputs and the outputs."""
        rank, size = dist.get_rank(), len(self.members)
        self.values, me = random.Random(self.seed + rank), self.members.index(rank)
        one, other, whole = self.tensor(), self.tensor(), self.tensor(size * self.shape[0])
        many, more = ([self.tensor() for _ in self.members] for _ in range(2))
        is_root, op = rank == self.root, getattr(dist.ReduceOp, self.operator)
        sent, received = self.counts[me], [row[me] for row in self.counts]
        source, target = self.tensor(sum(sent)), self.tensor(sum(received))
        if self.call == "ring":
            ahead, behind = self.members[(me + 1) % size], self.members[me - 1]
            pairs = [(dist.isend, one, ahead), (dist.irecv, other, behind)]
            batch = [dist.P2POp(*each, self.group) for each in pairs]
            return dist.batch_isend_irecv(batch), [one], [other]
        if self.call == "object":
            dist.all_gather_object(many, one.tolist() * rank, self.group)
            return [], [], many
        arguments, inputs, outputs = {
            "all_reduce": ((one, op), [one], [one]),
            "all_reduce_coalesced": (([one, whole], op), [one], [one, whole]),
            "reduce": ((one, self.root, op), [one], [one] * is_root),
            "reduce_scatter": ((one, many, op), many, [one]),
            "reduce_scatter_tensor": ((one, whole, op), [whole], [one]),
            "broadcast": ((one, self.root), [one], [one]),
            "gather": ((one, many if is_root else None, self.root), [one], many * is_root),
            "scatter": ((one, many if is_root else None, self.root), many, [one]),
            "all_gather": ((many, one), [one], many),
            "all_gather_into_tensor": ((whole, one), [one], [whole]),
            "all_to_all": ((more, many), many, more),
            "all_to_all_single": ((target, source, received, sent), [source], [target]),
            "barrier": ((), [], []),
        }[self.call]
        work = getattr(dist, self.call)(*arguments, group=self.group, async_op=self.is_async)
        return [work] * self.is_async, inputs, outputs


def plant(mistake, step, is_culprit, draw, spare_group):
    """Returns how many times this rank takes the step."""
    step.shape = [max(size, 2) for size in step.shape]
    step.counts = [[count + 1 for count in row] for row in step.counts]
    step.is_async |= mistake.startswith("early")
    step.is_transposed = False
    if mistake in ("dtype", "operator"):
        step.operator = "MAX"
    if not is_culprit:
        return 1
    if mistake == "operation":
        step.call = draw.choice([call for call in WITH_TENSORS if call != step.call])
    elif mistake == "dtype":
        step.dtype = torch.int32 if step.dtype != torch.int32 else torch.float32
    elif mistake == "shape":
        step.shape.append(2)
    elif mistake == "operator":
        step.operator = "MIN"
    elif mistake == "root":
        step.root = step.members[step.members.index(step.root) - 1]
    elif mistake == "split":
        me = step.members.index(dist.get_rank())
        step.counts[me - 1][me] += draw.choice([-1, 1])
    elif mistake == "group":
        step.members, step.group = list(range(dist.get_world_size())), spare_group
        step.counts = [[1] * len(step.members)] * len(step.members)
    step.is_strided = mistake == "stride"
    assert mistake != "raise"
    return {"skip": 0, "repeat": 2}.get(mistake, 1)


def run(seed, mistake=None):
    draw, rank, world = random.Random(seed), dist.get_rank(), dist.get_world_size()
    teams = [sorted(draw.sample(range(world), draw.randint(2, world))) for _ in range(2)]
    groups = [(list(range(world)), None), *((team, dist.new_group(team)) for team in teams)]
    spare_group = mistake and dist.new_group()
    length = draw.randint(4, 12)
    planted_at, in_flight = draw.randrange(length), []
    for index in range(length):
        is_planted = mistake is not None and index == planted_at
        step = Step(draw, MISTAKES[mistake][0] if is_planted else CALLS, groups)
        is_culprit = draw.choice(step.members) == rank and is_planted
        times = (
            plant(mistake, step, is_culprit, random.Random(seed), spare_group) if is_planted else 1
        )
        for _ in range(times * (rank in step.members)):
            works, inputs, outputs = step.start()
            in_flight.append((index, step.call, works, inputs, outputs))
            if is_culprit and mistake == "early read":
                outputs[-1].clone()
            if is_culprit and mistake == "early write":
                inputs[0].zero_()
        if draw.random() < 0.5 or index == length - 1:
            for number, call, works, _, outputs in reversed(in_flight):
                for work in works:
                    work.wait()
                print(seed, number, call, [plain(each) for each in outputs])
            in_flight.clear()
    for _, group in groups[1:]:
        dist.barrier()
        dist.destroy_process_group(group)


def plain(value):
    # Adding zero makes -0.0, which depends on the order of a reduction, 0.0.
    return (value.double() + 0.0).tolist() if isinstance(value, torch.Tensor) else value


def main(first_seed, count, mistake=None):
    dist.init_process_group("gloo")
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        run(seed, mistake)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
