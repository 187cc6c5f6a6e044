"""The example target, with more to observe and with the traits named on its command line.

A trait is a fault, or a designed difference; "declare" puts the differences in its hello.
"""

import functools
import json
import math
import os
import struct
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import example
from example import fp32

TRAITS = set(sys.argv[1:])
DIFFERENCES = """mean_by_reciprocal divisor_epsilon mean_by_weight_sum gradient_divided_first
    data_parallel_updates_all_rows mch_routing_by_range mch_history_first_batch eviction_fills_half
    eviction_keeps_weights eviction_keeps_optimizer_state fp16_step_rounded
    bias_correction_in_fp32 adam_by_reciprocal step_counts_evaluations max_norm_rounds_twice"""
ADAMS = ["adam", "partial_rowwise_adam", "lamb", "partial_rowwise_lamb"]


def fp16(value):
    return struct.unpack("e", struct.pack("e", value))[0]


def sum_of_squares(values):
    return functools.reduce(lambda total, x: fp32(total + fp32(x * x)), values, 0.0)


def norm(values):
    return fp32(math.sqrt(sum_of_squares(values)))


def bias_correction(beta, step):
    if "bias_correction_in_fp32" not in TRAITS:
        return fp32(1 - beta**step)
    # As far off as CUDA's powf may be, either way in turn.
    power = beta**step
    return 1 - fp32(power + (-1) ** step * 3 * 2**29 * math.ulp(power))


class Slots:
    """One shard's MCH under LFU, with an eviction round after every step."""

    def __init__(self, shard):
        self.empty = list(shard.rows)[:-1]
        self.miss_row = shard.rows[-1]
        self.residents = {}
        self.capacity = None

    def admit(self, ids):
        """Returns the rows that have new owners."""
        if self.capacity is None:
            capped = "mch_history_first_batch" in TRAITS
            self.capacity = int(1.25 * len(ids)) if capped else sys.maxsize
        candidates = []
        for raw, count in sorted(Counter(ids[: self.capacity]).items()):
            if raw in self.residents:
                self.residents[raw]["count"] += count
            else:
                candidates.append({"id": raw, "count": count})
        entries = [self.residents[raw] for raw in sorted(self.residents)]
        entries += [{"row": row, "count": 0} for row in self.empty]
        ranked = sorted(entries + candidates, key=lambda entry: -entry["count"])
        winners = [entry for entry in ranked[: len(entries)] if "row" not in entry]
        losers = [entry for entry in ranked[len(entries) :] if "row" in entry]
        for winner, loser in zip(winners, losers, strict=True):
            if self.residents.pop(loser.get("id"), None) is None:
                self.empty.remove(loser["row"])
            self.residents[winner["id"]] = {**winner, "row": loser["row"]}
        return [loser["row"] for loser in losers]

    def row_of(self, raw):
        return self.residents[raw]["row"] if raw in self.residents else self.miss_row


class Table(example.Table):
    def __init__(self, config):
        if "own-plan" in TRAITS:
            size = [config["num_embeddings"], config["embedding_dim"]]
            whole = {"rank": 0, "offsets": [0, 0], "sizes": size}
            config = {**config, "sharding_type": "table_wise", "shards": [whole]}
        super().__init__(config)
        self.first, self.sums = {}, Counter()
        self.moments, self.step_count = {}, 0
        self.slots = [Slots(shard) for shard in self.shards if config["managed_collision"]]

    def load(self, rows, weights):
        self.first.update(zip(rows, weights, strict=True))
        super().load(rows, weights)

    def remap(self, features, training):
        """Replaces the ids of all ranks' features by rows."""
        limit = self.config["managed_collision"]["input_hash_size"]
        span = -(-(limit or 2**63 - 1) // len(self.slots))

        def owner(raw):
            bucket = raw % 2**64 // span
            return self.slots[bucket if bucket < len(self.slots) else raw % 2**64 % len(self.slots)]

        ids = [raw for feature in features for bag in feature["ids"] for raw in bag]
        for shard, slots in zip(self.shards, self.slots, strict=True) if training else []:
            for row in slots.admit([raw for raw in ids if owner(raw) is slots]):
                self.reset(shard, row)
        for feature in features:
            feature["ids"] = [[owner(raw).row_of(raw) for raw in bag] for bag in feature["ids"]]

    def reset(self, shard, row):
        if "eviction_fills_half" in TRAITS:
            shard.weights[row] = [0.5] * len(shard.columns)
        elif "eviction_keeps_weights" not in TRAITS:
            shard.weights[row] = list(self.first[row])
        if "eviction_keeps_optimizer_state" not in TRAITS:
            del self.sums[shard, row]

    def divisor(self, bag):
        count = super().divisor(bag)
        if "mean_by_weight_sum" in TRAITS and bag and self.config["pooling"] == "mean":
            count = sum(weight for _, weight in bag) or 1
        if "divisor_epsilon" in TRAITS:
            count = fp32(count + fp32(1e-6))
        return 1 / fp32(1 / count) if "mean_by_reciprocal" in TRAITS else count

    def pool(self, bag, rank):
        if "loses-last-row" in TRAITS and len(self.shards) > 1:
            bag = [(row, w * (row != self.config["num_embeddings"] - 1)) for row, w in bag]
        if "narrows-ids" in TRAITS:
            bag = [(row, weight * (row < 2**31)) for row, weight in bag]
        return super().pool(bag, rank)

    def update(self, gradients, world_size):
        if "sums-over-ranks" in TRAITS or "gradient_divided_first" in TRAITS:
            world_size = 1
        if "data_parallel_updates_all_rows" in TRAITS:
            gradients = {
                row: [0.0] * self.config["embedding_dim"] for row in self.first
            } | gradients
        if "fp16_step_rounded" in TRAITS:
            rate = self.config["optimizer"]["learning_rate"]
            for shard in self.shards:
                for row in gradients.keys() & shard.weights.keys():
                    steps = [fp16(rate * g / world_size) for g in gradients[row]]
                    pairs = zip(shard.weights[row], steps, strict=True)
                    shard.weights[row] = [fp16(weight - step) for weight, step in pairs]
        elif self.config["optimizer"]["type"] == "sgd":
            super().update(gradients, world_size)
        elif self.config["optimizer"]["type"] in ADAMS:
            for shard in self.shards:
                for row in gradients.keys() & shard.weights.keys():
                    own = [fp32(fp32(gradients[row][each]) / world_size) for each in shard.columns]
                    self.adam(shard, row, own)
        else:
            self.rowwise_adagrad(gradients, world_size)
        last = self.shards[-1]
        if "writes-stray-row" in TRAITS:
            last.weights[max(last.weights.keys() - gradients.keys())][0] += 1
        if "copy-drifts" in TRAITS:
            last.weights[min(gradients)][0] += 1

    def rowwise_adagrad(self, gradients, world_size):
        optimizer = self.config["optimizer"]
        rate, kept = optimizer["learning_rate"], 1
        if optimizer["weight_decay_mode"] == "decouple":
            kept = fp32(1 - fp32(rate * optimizer["weight_decay"]))
        for shard in self.shards:
            for row in gradients.keys() & shard.weights.keys():
                own = [fp32(gradients[row][column] / world_size) for column in shard.columns]
                mean_square = fp32(fp32(sum(fp32(g * g) for g in own)) / len(own))
                total = self.sums[shard, row] = fp32(self.sums[shard, row] + mean_square)
                step = fp32(rate / fp32(fp32(math.sqrt(total)) + optimizer["eps"]))
                pairs = zip(shard.weights[row], own, strict=True)
                shard.weights[row] = [fp32(fp32(kept * w) - fp32(step * g)) for w, g in pairs]
                shard.weights[row] = self.stored(shard.weights[row], optimizer["max_norm"])

    def stored(self, row, max_norm):
        narrow = fp16 if self.config["data_type"] == "fp16" else float
        if "max_norm_rounds_twice" in TRAITS:
            row = [narrow(w) for w in row]
        if 0 < max_norm < norm(row):
            row = [fp32(w * fp32(max_norm / norm(row))) for w in row]
        return [narrow(w) for w in row]

    def moments_of(self, shard, row):
        width = len(shard.columns)
        is_partial = self.config["optimizer"]["type"].startswith("partial")
        return self.moments.setdefault(
            (shard, row), ([0.0] * width, [0.0] * (1 if is_partial else width))
        )

    def adam(self, shard, row, gradient):
        optimizer, weights = self.config["optimizer"], shard.weights[row]
        beta1, beta2, eps = (fp32(optimizer[key]) for key in ("beta1", "beta2", "eps"))
        m, v = self.moments_of(shard, row)
        squares = [fp32(g * g) for g in gradient]
        if optimizer["type"].startswith("partial"):
            squares = [fp32(sum_of_squares(gradient) / len(gradient))]
        for moment, beta, new in (m, beta1, gradient), (v, beta2, squares):
            pairs = zip(moment, new, strict=True)
            moment[:] = [fp32(fp32(beta * old) + fp32(fp32(1 - beta) * x)) for old, x in pairs]
        direction = []
        for i, weight in enumerate(weights):
            mean = fp32(m[i] / bias_correction(beta1, self.step_count))
            square = fp32(v[i % len(v)] / bias_correction(beta2, self.step_count))
            divisor = fp32(fp32(math.sqrt(square)) + eps)
            step = mean * fp32(1 / divisor) if "adam_by_reciprocal" in TRAITS else mean / divisor
            direction.append(fp32(fp32(step) + fp32(fp32(optimizer["weight_decay"]) * weight)))
        rate = fp32(optimizer["learning_rate"])
        if optimizer["type"].endswith("lamb"):
            rate = fp32(rate * fp32(norm(weights) / norm(direction))) if norm(direction) else 0
        pairs = zip(weights, direction, strict=True)
        shard.weights[row] = [fp32(w - fp32(rate * r)) for w, r in pairs]

    def state(self, shard, watched):
        state = super().state(shard, watched)
        kind = self.config["optimizer"]["type"]
        if kind in ADAMS:
            moments = [self.moments_of(shard, row) for row in state["rows"]]
            state["momentum1"] = [m for m, _ in moments]
            state["exp_avg_sq"] = [v[0] if kind.startswith("partial") else v for _, v in moments]
        elif kind != "sgd":
            state["momentum1"] = [self.sums[shard, row] for row in state["rows"]]
        if self.slots:
            residents = self.slots[self.shards.index(shard)].residents.values()
            state["residents"] = [dict(resident) for resident in residents]
            for resident in state["residents"]:
                resident["count"] += "miscounts-residents" in TRAITS
                if "narrows-residents" in TRAITS:
                    resident["id"] = int(float(resident["id"]))
        return state

    def layouts(self, rank):
        rows, width = self.config["num_embeddings"], self.config["embedding_dim"]
        shards = [dict(shard) for shard in reversed(self.config["shards"])]
        if "leaves-gap" in TRAITS:
            shards[-1]["sizes"] = [shards[-1]["sizes"][0] - 1, width]
        if "size-from-local" in TRAITS:
            rows = self.config["shards"][rank]["sizes"][0] * len(shards)
        tensors = {"weight": ([rows, width], shards)}

        def stacked(shard):
            block = shard["offsets"][1] // shard["sizes"][1]
            offset = block * rows + shard["offsets"][0]
            return {"rank": shard["rank"], "offsets": offset, "sizes": shard["sizes"][:1]}

        if self.slots:
            tensors["zch_slots"] = (rows, [stacked(shard) for shard in shards])
        holds = any(shard["rank"] == rank for shard in shards)
        if self.config["optimizer"]["type"] == "rowwise_adagrad" and holds:
            block_count = width // shards[0]["sizes"][1]
            tensors["momentum1"] = (block_count * rows, [stacked(shard) for shard in shards])
        common = {"table": self.config["name"], "sharding_type": self.config["sharding_type"]}
        return [
            common
            | {"tensor": name, "global_size": size, "shards": tiles}
            | {"held": [tile for tile in tiles if tile["rank"] == rank]}
            for name, (size, tiles) in tensors.items()
        ]


class Target(example.Target):
    table_type = Table

    def hello(self, request):
        if "leaves-child" in TRAITS:
            child = subprocess.Popen(["sleep", "600"])
            Path("pids").write_text(f"{os.getpid()} {child.pid}")
        if "counts-starts" in TRAITS:
            with open("starts", "a") as file:
                file.write("x")
        if "unavailable" in TRAITS:
            return {"type": "unavailable", "reason": "Install the frobnicator."}
        if request["factory"] == "no:such":
            return {"type": "error", "message": "There is no module no."}
        hello = json.loads(json.dumps(example.HELLO))
        hello["observes"] = ["layouts", "state", "remapped", "residents"]
        if "outputs-only" in TRAITS:
            hello["observes"] = []
        if "rich" in TRAITS:
            hello["supports"]["optimizers"].append("rowwise_adagrad")
            hello["supports"]["features"] += ["mch", "weight_decay"]
            if TRAITS & {"fp16_step_rounded", "max_norm_rounds_twice"}:
                hello["supports"]["features"] += ["fp16_tables", "max_norm"]
            # Slots lists every row.
            hello["supports"]["max_table_elements"] = 10_000
        if "adams" in TRAITS:
            hello["supports"]["optimizers"] = ADAMS
            hello["supports"]["features"].append("weight_decay")
        if "narrow" in TRAITS:
            hello["supports"] = {"sharding_types": ["column_wise"], "column_multiple": 4}
            hello["supports"] |= {"max_world_size": 3}
        if "declare" in TRAITS:
            hello["differences"] = [name for name in DIFFERENCES.split() if name in TRAITS]
        if "misspells" in TRAITS:
            hello["differences"] = ["mean_by_magic"]
        return hello | {"protocol": 2 if "from-the-future" in TRAITS else 1, "scripts": True}

    def case(self, request):
        world_size = request["world_size"]
        if "declines-odd-worlds" in TRAITS and world_size % 2:
            return {"type": "unsupported", "reason": "odd worlds need a GPU"}
        if "raises" in TRAITS and world_size > 1:
            kind = "TooMany" if world_size > 2 else "Pair"
            return {"type": "error", "message": f"{kind}: no\x1b[2J", "kind": kind, "ranks": [1]}
        answer = super().case(request) | {"own_plan": "own-plan" in TRAITS - {"outputs-only"}}
        if "declare-for-item" in TRAITS:
            answer["differences"] = {
                "item": [name for name in DIFFERENCES.split() if name in TRAITS]
            }
        answer["layouts"] = [
            [layout for table in self.tables.values() for layout in table.layouts(rank)]
            for rank in range(world_size)
        ]
        return answer

    def step(self, request):
        self.misbehave(request)
        self.load(request)
        request["load"] = {}
        batches = request["ranks"]
        for table in self.tables.values():
            table.step_count += request["training"] or "step_counts_evaluations" in TRAITS
        remapped = [[None] * len(self.lookups) for _ in batches]
        for index, lookup in enumerate(self.lookups):
            if self.tables[lookup["table"]].slots:
                features = [batch["features"][index] for batch in batches]
                self.tables[lookup["table"]].remap(features, request["training"])
                for rank, feature in enumerate(features):
                    shift = "shifts-remapped" in TRAITS
                    remapped[rank][index] = [row + shift for bag in feature["ids"] for row in bag]
        share = fp32(1 / len(batches))
        for batch in batches if "gradient_divided_first" in TRAITS else []:
            batch["gradients"] = [
                [[fp32(value * share) for value in vector] for vector in vectors]
                for vectors in batch["gradients"]
            ]
        answer = super().step(request)
        for rank, rows in zip(answer["ranks"], remapped, strict=True):
            rank["remapped"] = rows
        self.spoil(request, answer["ranks"])
        return answer

    def misbehave(self, request):
        if "crashes" in TRAITS and len(request["ranks"]) > 1:
            print("the last words", file=sys.stderr, flush=True)
            os.kill(os.getpid(), 9)
        if "hangs" in TRAITS:
            Path("hanging").touch()
            time.sleep(600)
        while "floods" in TRAITS:
            sys.stdout.write("x" * 65536)
        if "chatters" in TRAITS:
            print("Loading the model...")
        if "logs-a-lot" in TRAITS:
            sys.stderr.write("noise\n" * 100_000)

    def spoil(self, request, ranks):
        outputs, state = ranks[-1]["outputs"], ranks[-1]["state"]
        if "gives-nan" in TRAITS:
            outputs[0][0][0] = math.nan
        if "gives-text" in TRAITS:
            outputs[0][0][0] = "0.5"
        if "drops-sample" in TRAITS:
            outputs[0].pop()
        if "drops-rank" in TRAITS:
            ranks.pop()
        if "drops-shard" in TRAITS:
            state.pop()
        if "moves-shard" in TRAITS:
            ranks[0]["state"].append(state.pop())
        if "evaluation-writes" in TRAITS and not request["training"]:
            state[0]["weights"][0][0] += 1

    def script(self, request):
        suffix = "/../x" if "escapes-folder" in TRAITS else ".json"
        return {"type": "script", "suffix": suffix, "text": json.dumps(request)}


if __name__ == "__main__":
    Target().serve()
