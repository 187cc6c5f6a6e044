"""A small TorchRec job with managed collision, for docs/torchrec-bridge.md.

On its own it writes its scenario. Under torchrun it trains on the CPU with a plan of shardsim's.
"""

import argparse
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torchrec.distributed import DistributedModelParallel
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import shardsim

ID_RANGE = 10**9
IDS = torch.arange(0, ID_RANGE, ID_RANGE // 200)


def make_model() -> Any:
    meta = torch.device("meta")
    tables = [torchrec.EmbeddingBagConfig(1000, 16, "item", feature_names=["item"])]
    bags = torchrec.EmbeddingBagCollection(tables, device=meta)
    apply_optimizer_in_backward(torch.optim.Adagrad, bags.parameters(), {"lr": 0.1})
    remapper = mc_modules.MCHManagedCollisionModule(
        1000, meta, mc_modules.LFU_EvictionPolicy(), eviction_interval=1, input_hash_size=ID_RANGE
    )
    collisions = mc_modules.ManagedCollisionCollection({"item": remapper}, tables)
    return ManagedCollisionEmbeddingBagCollection(bags, collisions)


def loss_of(model: Any) -> Any:
    """Each id has a vector of its own to learn."""
    lengths = torch.ones(len(IDS), dtype=torch.int32)
    pooled, _ = model(torchrec.KeyedJaggedTensor(["item"], IDS, lengths=lengths))
    return (pooled.wait().values() - (IDS / ID_RANGE)[:, None]).square().mean()


def report(model: Any, when: str) -> None:
    with torch.no_grad():
        loss = loss_of(model.eval())
    if torch.distributed.get_rank() == 0:
        print(f"loss {when}: {loss:.6f}")


def state_of(model: Any) -> dict[str, Any]:
    return {"model": model.state_dict(), "optim": model.fused_optimizer.state_dict()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--scenario", help="write the model's scenario to this file")
    job.add_argument("--plan", help="train with this output of `shardsim plan --json`")
    parser.add_argument("--load", help="a checkpoint to start from")
    parser.add_argument("--save", help="where to save a checkpoint")
    arguments = parser.parse_args()
    model = make_model()
    if arguments.scenario:
        imported = shardsim.from_torchrec(model, batch_size=len(IDS))
        imported.write(arguments.scenario)
        print(*imported.notes(), sep="\n")
        return

    torch.distributed.init_process_group("gloo")
    plan = shardsim.to_torchrec_plan(arguments.plan, model, "cpu")
    model = DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    if arguments.load:
        state = state_of(model)
        dcp.load(state, checkpoint_id=arguments.load)
        model.load_state_dict(state["model"])
        model.fused_optimizer.load_state_dict(state["optim"])
    report(model, "before")
    for _ in range(5):
        loss_of(model.train()).backward()
    report(model, "after")
    if arguments.save:
        dcp.save(state_of(model), checkpoint_id=arguments.save)
    # A rank that exits while gloo is still finishing a collective aborts.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
