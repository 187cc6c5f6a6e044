"""Times PyTorch's embedding_bag on the shapes that gpu_bench measured, and prints both.

    gpu_bench --json > results.json
    python3 bench/embedding_bag.py results.json

Both sides are credited with the same bytes, so the ratio is one of times. PyTorch gets all the
tables as one, so that it too needs a single call. The exit status is 3 without a usable PyTorch.
"""

import argparse
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def median_seconds(step: Callable[[], object], wait: Callable[[], None], calls: int) -> float:
    """As gpu_bench does: the median of five rounds of calls, after one that warms up."""
    rounds = []
    for _ in range(6):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait()
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds[1:])


def draw_rows(torch: Any, device: str, shape: dict[str, Any]) -> Any:
    """By table, from the distribution that gpu_bench draws from."""
    rows, power = shape["rows"], 1 - shape["exponent"]
    size = (shape["tables"], shape["bags"] * max(shape["bag_length"], 1))
    units = torch.rand(size, device=device, dtype=torch.float64)
    places = (1 + units * ((rows + 1) ** power - 1)) ** (1 / power) - 1
    return places.long().clamp(max=rows - 1)


def lookup_step(torch: Any, device: str, shape: dict[str, Any]) -> Callable[[], object]:
    tables, rows, bags, length = (shape[key] for key in ("tables", "rows", "bags", "bag_length"))
    precision = torch.float16 if shape["fp16"] else torch.float32
    weights = torch.rand(tables * rows, shape["width"], device=device, dtype=precision)
    first_rows = torch.arange(tables, device=device).unsqueeze(1) * rows
    ids = (draw_rows(torch, device, shape) + first_rows).flatten()
    offsets = torch.arange(tables * bags, device=device) * length

    def forward() -> Any:
        if length == 0:
            return torch.nn.functional.embedding(ids, weights, sparse=True)
        return torch.nn.functional.embedding_bag(ids, weights, offsets, mode="sum", sparse=True)

    if shape["part"] == "forward":
        return forward
    weights.requires_grad_()
    output = forward()
    gradient = torch.rand_like(output)
    optimizer = torch.optim.SGD([weights], lr=2**-10)

    def backward() -> None:
        optimizer.zero_grad()
        (forward() if shape["part"] == "step" else output).backward(gradient, retain_graph=True)
        optimizer.step()

    return backward


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="what gpu_bench --json printed")
    path = parser.parse_args().results
    try:
        report = json.loads(path.read_text())
        device = "cuda" if report["device"] == "cuda" else "cpu"
        compared = [result for result in report["kernels"] if result["embedding_bag"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{path} is not the output of gpu_bench --json: {error}")
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        print("PyTorch is not installed")
        return 3
    if device == "cuda" and not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} cannot use the GPU")
        return 3

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    print(f"PyTorch {torch.__version__} on {device}, beside shardsim on {report['machine']}")
    print(f"{'kernel':<52}{'shardsim GB/s':>15}{'PyTorch GB/s':>15}{'times as fast':>15}")
    for result in compared:
        step = lookup_step(torch, device, result["embedding_bag"])
        seconds = median_seconds(step, wait, report["calls"])
        own, other = (result["bytes"] / taken / 1e9 for taken in (result["seconds"], seconds))
        print(f"{result['name']:<52}{own:>15.4g}{other:>15.4g}{own / other:>15.3g}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
