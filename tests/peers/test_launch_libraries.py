"""PyTorch's and TorchRec's own distributed code runs as it is, and gives the right numbers."""

from pathlib import Path

import device_cases
from launch_case import UNPLACED, LaunchCase

# Training on shares of a batch must end where training on all of it does.
TRAINING = """
import copy
torch.manual_seed(0)
device = "cuda" if dist.get_backend() == "nccl" else "cpu"
if device == "cuda": torch.cuda.set_device(rank)
layers = [torch.nn.Linear(6, 12), torch.nn.ReLU(), torch.nn.Linear(12, 6)]
model = torch.nn.Sequential(*layers).to(device)
whole, data = copy.deepcopy(model), torch.randn(12, 6, device=device)
def train(model, batch):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model(data)
share = data.chunk(world)[rank]
{wrap}
torch.testing.assert_close(train(model, share) + 0, train(whole, data))
"""
DDP = "model = torch.nn.parallel.DistributedDataParallel(model, {})\n"
MESH = "mesh = dist.init_device_mesh(device, {})\n"

TORCHREC = """
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.datasets.random import RandomRecDataset
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import train_pipelines as train_pipeline
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.model_parallel import get_default_sharders
from torchrec.models.dlrm import DLRM, DLRMTrain
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if dist.get_backend() == "nccl" else "cpu")
if device.type == "cuda": torch.cuda.set_device(device)
def build(types=None):
    configs = [EmbeddingBagConfig(100, 16, name, feature_names=[name]) for name in "ab"]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    model, plan = DLRMTrain(DLRM(tables, 4, [16], [8, 1], device)), None
    if types:
        host = int(os.environ["LOCAL_WORLD_SIZE"])
        limits = {n: ParameterConstraints(sharding_types=[t]) for n, t in zip("ab", types)}
        topology = Topology(world, device.type, local_world_size=host)
        planner = EmbeddingShardingPlanner(topology, constraints=limits)
        plan = planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan)
def train(model, kind=train_pipeline.TrainPipelineSparseDist):
    pipeline = kind(model, torch.optim.SGD(model.parameters(), 0.1), device)
    batches = iter(RandomRecDataset(["a", "b"], 4, 100, ids_per_feature=2, num_dense=4))
    for step in range(4):
        assert pipeline.progress(batches)[0].isfinite()
"""


class Libraries(LaunchCase):
    def trains(self, wrap, world="1..4"):
        for backend in ("gloo", "nccl"):
            run = self.passes(TRAINING.format(wrap=wrap), world=world, backend=backend)
            self.assertEqual(run["warnings"], [])

    def test_ddp(self):
        self.trains(DDP.format("device_ids=[rank] if device == 'cuda' else None"))
        self.trains(DDP.format("find_unused_parameters=True, gradient_as_bucket_view=True"), 3)
        hook = """
def hook(state, bucket):
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0] / world)
model.register_comm_hook(None, hook)
"""
        self.trains(DDP.format("static_graph=True") + hook, 2)

    def test_ddp_with_uneven_inputs_hangs_unless_it_joins(self):
        body = """
        import contextlib
        model = torch.nn.Sequential(torch.nn.Embedding(5, 2, sparse=True), torch.nn.Linear(2, 1))
        model = torch.nn.parallel.DistributedDataParallel(model[{0}:])
        batch = torch.ones(2) if {0} else torch.tensor([rank])
        with {1}:
            for step in range({2}):
                model(batch).sum().backward()  # here
        print(next(model.parameters()).grad.to_dense().any(-1).tolist())
        """
        warnings = self.passes(body.format(1, "model.join()", "2 + rank"))["warnings"]
        self.assertEqual([each["kind"] for each in warnings], ["never-trained"])
        self.fails(
            "no-deadlock", "rank 1 waits", body.format(1, "contextlib.nullcontext()", "2 + rank")
        )
        run = self.passes(body.format(0, "contextlib.nullcontext()", "1"))
        self.assertEqual(run["output"], "[True, True, False, False, False]\n")

    def test_sync_batch_norm_is_batch_norm_on_the_whole_batch(self):
        wrap = """
model.insert(1, torch.nn.SyncBatchNorm(12).to(device))
whole.insert(1, torch.nn.BatchNorm1d(12).to(device))
for each in (model, whole): each[0].bias.requires_grad_(False)
"""
        body = TRAINING.format(wrap=wrap + DDP.format(""))
        body += "torch.testing.assert_close(model.module[1].running_var, whole[1].running_var)"
        self.passes(
            body.replace("return model(data)", "return model.eval()(data)"), world=3, backend="nccl"
        )

    def test_fsdp1_and_zero(self):
        wrap = "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
        wrap += "model = FSDP(model, device_id=rank, sync_module_states=True)"
        self.passes(TRAINING.format(wrap=wrap), world=3, backend="nccl")
        body = """
        from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel as FSDP
        model = FSDP(torch.nn.Linear(4, 4), device_id=rank, cpu_offload=CPUOffload(True))
        model(torch.rand(2, 4, device=rank)).sum().backward()
        """
        self.passes(body, backend="nccl")
        body = """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        model(torch.rand(2)).sum().backward()
        optimizer.step()
        """
        self.passes(body, "--require", "replica-agreement")

    def test_fsdp2(self):
        start = "from torch.distributed.fsdp import fully_shard\n"
        shard = "for each in (layers[0], layers[2], model): fully_shard(each, {})"
        self.trains(start + shard.format(""))
        mesh = MESH.format("(2, 2), mesh_dim_names=('replicate', 'shard')")
        self.trains(start + mesh + shard.format("mesh=mesh"), 4)

    def test_tensor_parallel(self):
        wrap = """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
share = data
"""
        self.trains(MESH.format("(world,)") + wrap)

    def test_dtensor_functional_collectives_and_checkpoints(self):
        body = """
        import torch.distributed._functional_collectives as functional
        import torch.distributed.checkpoint as dcp
        import torch.distributed.nn.functional as differentiable
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor
        mesh, group = dist.init_device_mesh("cpu", (world,)), dist.group.WORLD
        whole = torch.arange(35.0).view(7, 5)
        rows = distribute_tensor(whole, mesh, [Shard(0)])
        assert torch.equal(rows.redistribute(mesh, [Shard(1)]).full_tensor(), whole)
        dcp.save({"w": rows}, checkpoint_id="one")
        dcp.async_save({"w": rows * 2}, checkpoint_id="two").result()
        for name, factor in [("one", 1), ("two", 2)]:
            state = {"w": distribute_tensor(whole * 0, mesh, [Shard(1)])}
            dcp.load(state, checkpoint_id=name)
            assert torch.equal(state["w"].full_tensor(), whole * factor)
        x = torch.ones(world)
        assert functional.all_reduce(x, "sum", group).sum() == world**2
        assert functional.all_gather_tensor(x, 0, group).sum() == world**2
        assert functional.reduce_scatter_tensor(x, "avg", 0, group).tolist() == [1]
        assert functional.all_to_all_single(x * rank, None, None, group).tolist() == [*range(world)]
        assert functional.broadcast(x * rank, 0, group).sum() == 0
        assert functional.all_reduce_coalesced([x, x * 2], "max", group)[1][0] == 2
        assert functional.all_gather_into_tensor_coalesced([x, x], group)[1].sum() == world**2
        differentiable.all_reduce(x.requires_grad_()).sum().backward()
        assert x.grad.tolist() == [world] * world
        """
        self.passes(body, world="1..3")

    def test_objects_stores_metrics_and_loader_workers(self):
        body = """
        import datetime, torchmetrics
        from torch.utils.data import DataLoader, DistributedSampler
        names = [None] * world
        dist.all_gather_object(names, "r" * rank)
        mine = [None]
        dist.scatter_object_list(mine, names if rank == 0 else None)
        assert mine == ["r" * rank]
        (dist.recv_object_list if rank else dist.send_object_list)(mine, 1 - rank)
        assert mine == [""]
        store = dist.PrefixStore("mine", dist.distributed_c10d._get_default_store())
        store.add("count", 1 + rank), store.append("log", "x")
        dist.monitored_barrier()
        assert (store.get("count"), store.get("log"), store.check(["none"])) == (b"3", b"xx", False)
        assert store.compare_set("count", "9", "1") == b"3"
        try: store.wait(["none"], datetime.timedelta(seconds=1))
        except dist.DistStoreError: print("expired")
        metric, data = torchmetrics.SumMetric(), range(10)
        for batch in DataLoader(data, 2, sampler=DistributedSampler(data), num_workers=2):
            metric.update(batch.sum())
        print(metric.compute().item())
        """
        self.assertEqual(self.passes(body)["output"], "expired\n45.0\n")
        body = """
        import torchmetrics
        metric = torchmetrics.SumMetric()
        metric.update(1)
        if rank == 0: metric.compute()  # here
        """
        self.fails("no-deadlock", "torchmetrics's", body)

    def test_torchrec_pipelines_and_sharding_types(self):
        body = """
for kind in ["Base", "SparseDist", "SemiSync", "FusedSparseDist"]:
    train(build(["row_wise", "data_parallel"]), getattr(train_pipeline, "TrainPipeline" + kind))
train(build(["column_wise", "table_wise"]))
"""
        self.passes(
            TORCHREC + body, "--schedules", 2, "--require", "unsharded-parity", backend="nccl"
        )
        body = "train(build(['table_row_wise', 'table_column_wise']))"
        self.passes(TORCHREC + body, "--ranks-per-host", 2, world=4, backend="nccl")

    def test_torchrec_plans_for_the_device_that_the_script_asks_for(self):
        for backend, flags, device in [
            ("gloo", [], "cpu"),
            ("nccl", [], "cuda"),
            ("nccl", ["--plan-for", "cpu"], "cpu"),
            ("gloo", ["--plan-for", "cuda"], "cuda"),
        ]:
            body = """
from torchrec.distributed.planner import planners
plan = planners.EmbeddingShardingPlanner.plan
def spy(self, *args):
    print(self._topology.compute_device, self._topology.devices[0].storage.hbm > 0)
    return plan(self, *args)
planners.EmbeddingShardingPlanner.plan = spy
train(build())
"""
            run = self.passes(TORCHREC + body, *flags, backend=backend)
            self.assertEqual(run["output"], f"{device} {device == 'cuda'}\n")


class Cuda(LaunchCase):
    def test_a_script_takes_the_branches_that_it_would_on_gpus(self):
        body = """
        local = int(os.environ["LOCAL_RANK"])
        assert torch.cuda.is_available() and torch.cuda.device_count() == 2
        torch.cuda.set_device(local)
        device = torch.device("cuda", torch.cuda.current_device())
        assert (device.type, device.index, dist.get_backend()) == ("cuda", rank % 2, "nccl")
        host = torch.ones(2, pin_memory=True).pin_memory()
        moved = [host.cuda(), host.to(device), host.to(local), host.to("cuda", torch.float32)]
        moved += [torch.ones(2, device="cuda"), torch.tensor([1.0, 1], device=local) * 1]
        stream, start, end = torch.cuda.Stream(), torch.cuda.Event(True), torch.cuda.Event(True)
        with torch.cuda.stream(stream):
            start.record()
            works = [dist.all_reduce(x.to(device), async_op=True) for x in moved]
        torch.cuda.current_stream().wait_stream(stream)
        end.record(), torch.cuda.synchronize(), dist.barrier(device_ids=[local])
        assert start.elapsed_time(end) > 0 and host.tolist() == [1, 1] and not host.is_cuda
        assert all(x.is_cuda and x.device.type == "cuda" and x[0] == 4 for x in moved)
        model = torch.nn.Linear(2, 2).to(local)
        model.weight.register_hook(lambda grad: grad + torch.zeros(1, device="cuda"))
        scaler = torch.amp.GradScaler("cuda")
        with torch.autocast("cuda", torch.bfloat16):
            out = model(moved[0])
        assert out.dtype == torch.bfloat16
        scaler.scale(out.sum()).backward()
        assert scaler.is_enabled() and torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
        with torch.random.fork_rng(): out.record_stream(stream)
        accelerator = torch.accelerator.current_accelerator()
        assert dist.get_default_backend_for_device(accelerator) == "nccl"
        torch.save(model.state_dict(), f"{rank}.pt")
        model.load_state_dict(torch.load(f"{rank}.pt", map_location=f"cuda:{local}"))
        """
        run = self.passes(body, "--ranks-per-host", 2, world=4, backend="nccl")
        self.assertIn("asked for CUDA", str(run["not_covered"]))

    def test_a_tensor_is_known_to_be_where_a_real_gpu_leaves_it(self):
        body = """
        from device_cases import ON_GPU, ON_HOST, expressions, value_of
        from shardsim.torch.gpu.places import device_type_of
        for text, kind in (ON_GPU, "cuda"), (ON_HOST, "cpu"):
            wrong = [each for each in expressions(text) if device_type_of(value_of(each)) != kind]
            assert not wrong, (kind, wrong)
        """
        self.write(Path(device_cases.__file__).read_text(), backend=None, name="device_cases.py")
        self.passes(body, world=1, backend="nccl")

    def test_a_move_copies_exactly_where_it_changes_the_device(self):
        body = f"""
        host = torch.ones(2); gpu = host.cuda()
        named = "CPU".lower()  # As if it were read from a file.
        assert gpu.to(named) is not gpu and gpu.to({UNPLACED}.device) is gpu
        assert not gpu.to(torch.nn.Linear(1, 1).bias.device).is_cuda
        moved = torch.nn.Module(); moved.register_buffer("x", host); moved.cuda()
        assert moved.x.is_cuda and gpu.is_cuda and not host.is_cuda and not gpu.to("meta").is_cuda
        """
        self.passes(body, world=1, backend="nccl")

    def test_an_asynchronous_save_needs_gloo_and_then_overlaps_nccls_calls(self):
        body = """
        import torch.distributed.checkpoint as dcp
        x = torch.ones(2).cuda()
        saving = dcp.async_save({"x": x}, checkpoint_id="saved")  # here
        if rank == 0: saving.result()
        dist.all_reduce(x)
        saving.result()
        """
        self.passes(body, "--schedules", 3, backend="cpu:gloo,cuda:nccl")
        for backend in "nccl", "undefined":
            self.fails("shape-invariants", "Give it a gloo group", body, backend=backend)

    def test_attention_can_be_sharded_by_head(self):
        body = """
        from torch.distributed.tensor import Shard, distribute_tensor
        from torch.nn.functional import scaled_dot_product_attention as attend
        torch.manual_seed(0)
        whole = torch.randn(2, 4, 3, 8, device="cuda")
        heads = distribute_tensor(whole, dist.init_device_mesh("cuda", (world,)), [Shard(1)])
        out = attend(*[heads.requires_grad_()] * 3, is_causal=True).full_tensor()
        out.sum().backward()
        torch.testing.assert_close(out, attend(whole, whole, whole, is_causal=True))
        """
        self.passes(body, backend="nccl")
