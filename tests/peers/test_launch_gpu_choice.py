"""Which GPU each rank would use, and whether its host has it."""

from launch_case import UNPLACED, LaunchCase

HOSTS = "--ranks-per-host"
REDUCE = "dist.all_reduce(torch.ones(1).cuda())  # here\n"
CHOOSE = "torch.cuda.set_device(rank)\n"
# For scripts that do something before they join their group.
START = "import os, sys, torch, torch.distributed as dist; rank = int(os.environ['RANK'])\n"
JOIN = "dist.init_process_group('nccl')\n"
VISIBLE = "os.environ['CUDA_VISIBLE_DEVICES'] = {}\n"
LIBRARY = "sys.path.append(os.path.abspath('site-packages')); import library\n"
IN_A_THREAD = """
from concurrent.futures import ThreadPoolExecutor
stream = torch.cuda.Stream()
def load():
    {}
dist.all_reduce(ThreadPoolExecutor().submit(load).result())  # here
"""


class SharedGpus(LaunchCase):
    def shares(self, ranks, body, backend="nccl"):
        self.fails(
            "shape-invariants", f"{ranks} used GPU", body, HOSTS, 4, world=4, backend=backend
        )

    def does_not_share(self, body, backend="nccl", gpus=4):
        self.assertEqual(self.passes(body, HOSTS, gpus, world=4, backend=backend)["warnings"], [])

    def test_two_ranks_of_a_host_must_not_give_nccl_one_gpu(self):
        own = "dist.all_reduce(torch.ones(1).cuda(rank))\n"
        self.shares("ranks 2-3", "torch.cuda.set_device(min(rank, 2))\n" + REDUCE)
        for body in (
            REDUCE,
            CHOOSE + REDUCE.replace("cuda()", "cuda(0)"),
            own + REDUCE,
            f"torch.ones(1).cuda(); dist.all_reduce({UNPLACED})  # here",
            own + "dist.all_gather_object([0] * world, rank)  # here",
            "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())",
        ):
            self.shares("ranks 0-3", body)
        (warning,) = self.passes(REDUCE, world=4, backend="nccl")["warnings"]
        self.assertEqual(warning["kind"], "shared-gpu")
        self.passes(REDUCE, HOSTS, 1, world=4, backend="nccl")
        for body in (
            own + "dist.broadcast_object_list([0], 0, device=torch.device('cuda', rank))",
            "x = torch.ones(1).cuda(rank); x.cuda(0); dist.all_reduce(x + 1)",
            "import torch.distributed.fsdp as f; f.fully_shard(torch.nn.Linear(4, 4))\n" + REDUCE,
            "torch.cuda.set_device(3 - rank)\n" + REDUCE,
            "with torch.cuda.device(rank): " + REDUCE,
            "with torch.cuda.stream(torch.cuda.Stream(rank)): " + REDUCE,
            "with torch.cuda.device_of(torch.ones(1).cuda(rank)): " + REDUCE,
            "dist.init_device_mesh('cuda', (world,))\n" + REDUCE,
            "dist.all_reduce(torch.ones(1, device=torch.ones(1).cuda(rank).device))",
        ):
            self.does_not_share(body)

    def test_a_call_may_name_its_gpu_without_a_tensor(self):
        barrier = CHOOSE + "dist.barrier(device_ids=[{}])  # here"
        self.shares("ranks 0-3", barrier.format(0))
        self.does_not_share(barrier.format("rank"))
        self.does_not_share(barrier.format(0), backend="gloo")
        join = START + "dist.init_process_group(device_id=torch.device('cuda', {}))  # here"
        self.shares("ranks 0-3", join.format(0), backend=None)
        self.does_not_share(join.format("rank"), backend=None)
        group = CHOOSE + "dist.new_group(device_id=torch.device('cuda', {}))  # here"
        self.shares("ranks 0-3", group.format(0))
        self.does_not_share(group.format("rank"))
        self.fails("rank-error", "with an index", join.format(None), backend=None)
        self.fails("rank-error", "with an index", group.format(None), backend="nccl")
        on_the_host = group.replace("'cuda', {}", "'cpu'")
        self.fails("rank-error", "a GPU with an index", on_the_host, backend="nccl")
        bound = join.format("rank").replace("# here", "\n")
        self.does_not_share(bound + group.format("rank"), backend=None)
        self.fails(
            "rank-error", "another device_id", bound + group.format("1 - rank"), backend=None
        )

    def test_ddp_must_be_given_the_gpu_of_its_model(self):
        body = CHOOSE + "from torch.nn.parallel import DistributedDataParallel as DDP\n"
        body += "DDP(torch.nn.Linear(1, 1).cuda(), device_ids=[{}])  # here"
        finding = self.fails("rank-error", "parameters on cuda:1", body.format(0), backend="nccl")
        self.assertEqual(finding["ranks"], [1])
        for gpu in "rank", "torch.device('cuda')", "torch.cuda.current_device()":
            self.does_not_share(body.format(gpu))

    def test_a_new_thread_starts_on_gpu_0(self):
        self.shares("ranks 0-3", CHOOSE + IN_A_THREAD.format("return torch.ones(1).cuda()"))
        for line in (
            "torch.cuda.set_device(rank); return torch.ones(1).cuda()",
            "with torch.cuda.stream(stream): return torch.ones(1).cuda()",
            "torch.cuda.set_device(0); return torch.ones(1).cuda(rank)",
        ):
            self.does_not_share(CHOOSE + IN_A_THREAD.format(line) + REDUCE)

    def test_a_librarys_thread_is_taken_to_keep_the_gpu(self):
        library = """
        from concurrent.futures import ThreadPoolExecutor
        def in_thread(work): return ThreadPoolExecutor().submit(lambda: work()).result()
        """
        self.write(library, None, "site-packages/library.py")
        body = "dist.all_reduce(library.in_thread(lambda: torch.ones(1).cuda()))"
        self.does_not_share(LIBRARY + CHOOSE + body)

    def test_indexes_follow_the_scripts_list_of_visible_gpus(self):
        default = "os.environ.setdefault('CUDA_VISIBLE_DEVICES', {})\n"
        lists = "['0,1', '1,2', '3,0,2', '3,2,1,0'][rank]"
        for ranks, before, after in (
            ("ranks 0-3", VISIBLE.format("'3,2,1,0'"), ""),
            ("ranks 0, 3", VISIBLE.format(lists), CHOOSE.replace("rank", "[0, 0, 2, 3][rank]")),
            ("ranks 1-2", default.format(lists), CHOOSE.replace("rank", "[0, 1, 2, 0][rank]")),
        ):
            self.shares(ranks, START + before + JOIN + after + REDUCE, backend=None)
        own = VISIBLE.format("str(rank)")
        for before, after in (
            (own, "torch.cuda.set_device(rank % torch.cuda.device_count())\n"),
            (VISIBLE.format("'4, 5, 6, 7'"), CHOOSE),
            (default.format("str(rank)") + default.format("'0'"), ""),
            ("if 'CUDA_VISIBLE_DEVICES' not in os.environ: " + own, ""),
            (VISIBLE.format("os.getenv('CUDA_VISIBLE_DEVICES', '0,1,2,3').split(',')[rank]"), ""),
            ("os.environ.update(os.environ.copy())\n", CHOOSE),
        ):
            self.does_not_share(START + before + JOIN + after + REDUCE, backend=None, gpus=8)

    def test_a_list_comes_too_late_once_cuda_has_started(self):
        rest = VISIBLE.format("str(rank)") + JOIN + REDUCE
        for first in "FloatTensor(1)", "is_available()", "current_device()", "Stream()":
            self.shares("ranks 0-3", f"{START}torch.cuda.{first}\n{rest}", backend=None)
        for join in JOIN, "dist.init_process_group()\n":
            body = START + join + VISIBLE.format("str(rank)") + REDUCE
            self.shares("ranks 0-3", body, backend=None)
        by_nvml = "os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'; torch.cuda.is_available()\n"
        for first in "torch.cuda.device_count()\n", by_nvml:
            self.does_not_share(START + first + rest, backend=None)

    def test_a_subprocess_is_kept_off_real_gpus(self):
        self.passes("""
        import subprocess
        for variables in None, os.environ.copy(), {**os.environ}:
            subprocess.run(["printenv", "CUDA_VISIBLE_DEVICES"], env=variables, check=True)
        """)

    def test_a_spawned_rank_starts_cuda_anew(self):
        body = """
        import os, torch, torch.distributed as dist
        def run(rank):
            os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
            dist.init_process_group("nccl", "tcp://localhost:1", rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1).cuda())
        if __name__ == "__main__" and torch.cuda.is_available():
            torch.cuda.set_device(1)
            torch.multiprocessing.spawn(run, nprocs=2)
        """
        self.assertEqual(self.passes(body, "--spawns", HOSTS, 2, backend=None)["warnings"], [])

    def test_a_gpu_that_a_library_may_have_chosen_is_unknown(self):
        self.write("import torch\ntorch.cuda.is_available()", None, "site-packages/library.py")
        nccl = {"backend": "nccl"}
        for body in (
            REDUCE,
            "x = torch.ones(1).cuda()\n" + CHOOSE + "dist.all_reduce(x)",
            "torch.ones(1).cuda(); dist.all_gather_object([0, 0], rank)",
        ):
            self.is_unchecked("unknown-device", "set_device", LIBRARY + body, HOSTS, 2, **nccl)
            (warning,) = self.passes(LIBRARY + body, **nccl)["warnings"]
            self.assertIn("unless an installed library", warning["message"])
        self.passes(LIBRARY + REDUCE, HOSTS, 1, **nccl)
        self.does_not_share(LIBRARY + CHOOSE + REDUCE)
        own = VISIBLE.format("str(rank)")
        self.does_not_share(START + own + LIBRARY + JOIN + REDUCE, backend=None)


class MissingGpus(LaunchCase):
    def test_a_global_rank_is_no_device_on_a_second_host(self):
        for words, body in (
            ("ordinal 2", JOIN + "torch.cuda.set_device(rank)  # here"),
            ("no GPU is visible", VISIBLE.format("str(rank)") + JOIN),
        ):
            self.passes(START + body, world=4, backend=None)
            finding = self.fails("rank-error", words, START + body, HOSTS, 2, world=4, backend=None)
            self.assertEqual(finding["ranks"], [2, 3])

    def test_a_gpu_that_the_script_has_hidden_is_no_device(self):
        body = VISIBLE.format("str(rank)") + "torch.cuda.set_device(rank)  # here"
        finding = self.fails("rank-error", "ordinal 1 with CUDA_VISIBLE_DEVICES=1", body)
        self.assertEqual(finding["ranks"], [1])

    def test_set_device_needs_an_index(self):
        for device in "os.environ['LOCAL_RANK']", "torch.device('cuda')", "'cuda'", "'cpu'":
            self.fails("rank-error", "with an index", f"torch.cuda.set_device({device})  # here")
        self.passes("for each in -1, rank, f'cuda:{rank}': torch.cuda.set_device(each)")

    def test_a_script_may_hide_every_gpu(self):
        on_the_host = (
            "assert (torch.cuda.is_available(), torch.cuda.device_count()) == (False, 0)\n"
            "dist.init_process_group('gloo'); dist.all_reduce(torch.ones(1))"
        )
        for none in "''", "'-1'", "'0,0'":
            start = START + VISIBLE.format(none)
            self.passes(start + on_the_host, backend=None)
            for use in "torch.ones(1).cuda()", "torch.cuda.set_device(0)", JOIN.strip():
                self.fails("rank-error", "no GPU is visible", f"{start}{use}  # here", backend=None)


class MixedDevices(LaunchCase):
    SETUP = CHOOSE + "host, own = torch.ones(2), torch.ones(2).cuda()\n"

    def test_an_operation_needs_its_tensors_on_one_device(self):
        for words, line in (
            ("add got tensors on cpu and cuda:", "own + host"),
            ("mul got", "host *= own"),
            ("add got", "host += own.sum()"),
            ("add got", "total = host.sum(); total += own.sum()"),
            ("add got", "print(host.device); own + host"),
            ("stack got", "torch.stack([own.sum(), host.sum()])"),
            ("getitem got", "host[own.argsort()]"),
            ("equal got", "torch.equal(own.sum(), host.sum())"),
            ("sub got", "[own - x for x in torch.utils.data.DataLoader(host, 2, num_workers=1)]"),
            ("cat got", "torch.cat([own, host])"),
            ("linear got", "torch.nn.Linear(2, 1).cuda()(host)"),
            ("embedding got", "torch.nn.Embedding(2, 1)(own.long())"),
            ("mse_loss got", "torch.nn.MSELoss()(own, host)"),
            ("floordiv got", "own // host"),
            ("remainder got", "own % host"),
            ("max got", "torch.max(own, host)"),
            ("max got", "torch.max(host, own.sum())"),
            ("clamp got", "host.clamp(own.sum())"),
            ("setitem got", "host[own.argsort()] = 0"),
            ("assignment got", "own[own.argsort()] = host"),
            ("assignment got", "own[..., [1, 0]] = host"),
            ("assignment got", "own.requires_grad_().grad = host"),
            ("add got", f"own.to({UNPLACED}.device); own.cuda() + host"),
            ("maximum got", "torch.maximum(host, own.sum())"),
            ("add got", "own + torch.FloatTensor([1, 2])"),
            ("linear got", "import copy; copy.deepcopy(torch.nn.Linear(2, 1))(own)"),
            ("add got", f"(own * 2).to({UNPLACED}.device); own + host"),
            ("gru got", "torch.nn.GRU(2, 2).cuda()(host[None])"),
            ("lstm got", "torch.nn.LSTM(2, 2).cuda()(own[None], (host[None], host[None]))"),
            (
                "attention got",
                "torch.nn.functional.scaled_dot_product_attention(*[own[:, None]] * 3, host[None])",
            ),
            ("attention_forward got", "torch.nn.MultiheadAttention(2, 1)(*[own[None]] * 3)"),
            (
                "attention_forward got",
                "torch.nn.TransformerEncoderLayer(2, 1).cuda()(own[None], torch.zeros(1, 1))",
            ),
            (
                "attention_forward got",
                "torch.nn.MultiheadAttention(2, 1).cuda()"
                "(*[own[None]] * 3, attn_mask=torch.zeros(1, 1), is_causal=True)",
            ),
            ("add got", "own + torch.nn.utils.rnn.pad_sequence([host, host])"),
            ("pin_memory cannot", "own.pin_memory()"),
            (
                "pin_memory cannot",
                "list(torch.utils.data.DataLoader([{'a': own}], pin_memory=True))",
            ),
            (
                "worker cannot use CUDA",
                "list(torch.utils.data.DataLoader([own], num_workers=1))",
            ),
            (
                "unsafe to autocast",
                "with torch.autocast('cuda'): torch.nn.BCELoss()(own, own)",
            ),
            ("set_rng_state cannot", "torch.set_rng_state(torch.get_rng_state().cuda())"),
            ("set_rng_state cannot", "torch.random.set_rng_state(torch.get_rng_state().cuda())"),
            ("set_rng_state cannot", "torch.cuda.set_rng_state(torch.cuda.get_rng_state().cuda())"),
            ("set_rng_state cannot", "torch.cuda.set_rng_state_all([own.byte()])"),
            ("`lengths` cannot", "torch.nn.utils.rnn.pack_padded_sequence(own[None], own.long())"),
            ("Call .cpu()", "own.numpy()"),
            ("Call .cpu()", "import numpy; numpy.mean([own.sum(), own.max()])"),
            (
                "Call .cpu()",
                "torch.save(host, f'{rank}'); torch.load(f'{rank}', own.device).numpy()",
            ),
            ("Call .cpu()", "import numpy; numpy.asarray(own)"),
        ):
            self.fails("rank-error", words, f"{self.SETUP}{line}  # here", backend="nccl")
        for line in (
            "own - host.cuda(0)",
            "torch.nn.MSELoss()(own.sum(), host.cuda(0).sum())",
            f"own.to({UNPLACED}.device); own - host.cuda(0)",
        ):
            body = f"{self.SETUP}{line}  # here"
            self.assertEqual(self.fails("rank-error", "cuda:0 and cuda:1", body)["ranks"], [1])

    def test_what_pytorch_takes_across_devices_passes(self):
        body = """
own * host.sum(); own[host.long()]; host.copy_(own); own.view_as(host); own + host.type_as(own)
host.sum() + own.sum(); host[own.argmax()]; host.masked_fill(host > 0, own.sum())
own.cpu().numpy(); own.numpy(force=True); own.tolist(); torch.cat([own.to("cpu"), host])
rnn = torch.nn.utils.rnn
packed = rnn.pack_padded_sequence(own[None, :, None], host.long(), enforce_sorted=False)
assert packed.data.is_cuda and packed.batch_sizes.numpy() == [2] and host.pin_memory().is_cpu
steps, lengths = rnn.pad_packed_sequence(torch.nn.GRU(1, 1).cuda()(packed)[0])
steps + own; lengths + host; lengths.numpy(); torch.cat([torch.empty(0), own]) + own
torch.nn.TransformerEncoderLayer(2, 1).cuda()(own[None], torch.zeros(1, 1), is_causal=True) + own
model = torch.nn.Linear(2, 1).cuda()
torch.nn.DataParallel(model, [rank])(torch.ones(2))
torch.nn.parallel.DistributedDataParallel(model, [rank], output_device=0)(torch.ones(2)) + own
own[:] = host; host[:] = own; own[host.long()] = own.clone(); own[own > 0] = host[:1]
own[None][own.argmax()] = host; torch.ones(2).data = own
torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())
for count in 0, 1: list(torch.utils.data.DataLoader([host], pin_memory=True, num_workers=count))
with torch.autocast("cuda"), torch.autocast("cuda", enabled=False): torch.nn.BCELoss()(own, own)
"""
        run = self.passes(self.SETUP + body, backend="nccl")
        self.assertNotIn("train.py", str(run["not_covered"]))

    def test_a_tensor_that_is_saved_or_sent_as_an_object_comes_back_on_its_gpu(self):
        for arrive in (
            "rank or torch.save(own, 'file'); dist.barrier(); first = torch.load('file')",
            "both = [0, 0]; dist.all_gather_object(both, {'a': own}); first = both[0]['a']",
            "sent = [own]; dist.broadcast_object_list(sent); first = sent[0]",
        ):
            body = f"{self.SETUP}{arrive}\n"
            found = self.fails("rank-error", "cuda:0 and cuda:1", body + "own + first  # here")
            self.assertEqual(found["ranks"], [1])
            self.passes(body + "own + first.cuda()", HOSTS, 2, backend="nccl")
        load = "rank or torch.save(own, 'file'); dist.barrier(); own + torch.load('file', {})"
        for location in "own.device", "{'cuda:0': f'cuda:{rank}'}", "lambda s, _: s":
            self.passes(self.SETUP + load.format(location), HOSTS, 2, backend="nccl")

    def test_a_functional_collective_goes_by_the_device_of_its_input(self):
        start = f"{self.SETUP}from torch.distributed import _functional_collectives as calls\n"
        for call in "all_reduce({}, 'sum', dist.group.WORLD)", "all_gather_tensor({}, 0, [0, 1])":
            body = f"{start}print(calls.{call} * 2)  # here"
            self.fails("shape-invariants", "on the host", body.format("host"), backend="nccl")
            run = self.passes(body.format("own"), HOSTS, 2, backend="nccl")
            self.assertNotIn("train.py", str(run["not_covered"]))
            self.fails(
                "shape-invariants",
                "used GPU 0",
                body.format("own.cuda(0)"),
                HOSTS,
                2,
                backend="nccl",
            )

    def test_torchrecs_lazy_values_are_on_the_device_of_what_they_wait_for(self):
        start = f"{self.SETUP}from torchrec.distributed.types import LazyNoWait as Lazy\n"
        self.passes(start + "torch.stack([Lazy(own), Lazy(own)]) + own; assert Lazy(own).is_cuda")
        self.fails("rank-error", "cat got", start + "torch.cat([Lazy(own), host])  # here")

    def test_a_sharded_module_on_a_gpu_needs_its_ids_there(self):
        body = """
import torchrec
config = torchrec.EmbeddingBagConfig(9, 4, "a", feature_names=["a"])
model = torch.nn.Sequential(torchrec.EmbeddingBagCollection([config], device=torch.device("meta")))
model.other = torch.nn.Identity()
model.other.weight = torch.nn.Parameter(own)
model = torchrec.distributed.DistributedModelParallel(model, device=own.device)
ids = torchrec.KeyedJaggedTensor.from_lengths_sync(["a"], host.long(), host.int())
model(ids{}).wait()  # here
"""
        self.passes(self.SETUP + body.format(".to(own.device)"), backend="nccl")
        self.fails("rank-error", "ids on the host", self.SETUP + body.format(""), backend="nccl")

    def test_a_batch_from_a_worker_is_on_the_host_whatever_its_class(self):
        body = """
import dataclasses, torchrec.streamable
@dataclasses.dataclass
class Batch(torchrec.streamable.Pipelineable):
    labels: list
    record_stream = None
    def to(self, device, non_blocking): return Batch([{}])
class Model(torch.nn.Linear):
    def forward(self, batch): return super().forward(batch.labels[0]), None  # here
from torchrec.distributed import TrainPipelineBase
model = Model(2, 1).cuda()
pipeline = TrainPipelineBase(model, torch.optim.SGD(model.parameters()), own.device)
pipeline.progress(iter(torch.utils.data.DataLoader([host] * 2, collate_fn=Batch, num_workers=1)))
"""
        self.passes(self.SETUP + body.format("self.labels[0].to(device)"))
        self.fails("rank-error", "linear got", self.SETUP + body.format("self.labels[0]"))

    def test_autocast_widens_what_it_does_on_a_gpu(self):
        body = """
with torch.autocast("cuda", torch.bfloat16):
    narrow = torch.nn.Linear(2, 2).cuda()(own)
    wide = narrow.softmax(0), narrow.sum(), narrow**2, torch.nn.functional.layer_norm(narrow, [2])
    assert all(each.dtype == torch.float32 and each.is_cuda for each in wide)
    assert narrow.mean().dtype == narrow.cpu().sum().dtype == torch.bfloat16
assert narrow.sum().dtype == torch.bfloat16
"""
        self.passes(self.SETUP + body, backend="nccl")

    def test_groups_by_host_have_a_member_for_each_of_its_gpus(self):
        body = """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy
torch.cuda.set_device(rank % 2)
hybrid, never = ShardingStrategy.HYBRID_SHARD, lambda **unit: False
model = FSDP(torch.nn.Linear(2, 2).cuda(), sharding_strategy=hybrid, auto_wrap_policy=never)
assert model.process_group.size() == dist.new_subgroups()[0].size() == 2
model(torch.ones(2).cuda()).sum().backward()
"""
        self.passes(body, HOSTS, 2, world=4, backend="nccl")

    def test_a_mix_without_a_known_rule_is_not_covered(self):
        body = "torch.atan2(own, host); torch.rand(2, device='cuda', generator=torch.Generator())"
        notes = str(self.passes(self.SETUP + body, backend="nccl")["not_covered"])
        self.assertRegex(notes, "whether atan2 at train.py:[0-9]+ got tensors on one device")
        self.assertRegex(notes, "whether rand at train.py:[0-9]+ got a generator on the GPU")

    def test_an_optimizers_state_must_be_where_its_parameters_are(self):
        body = """
model = torch.nn.Linear(2, 1){}
optimizer = torch.optim.{}(model.parameters(), 0.1)
model.cuda()(own).sum().backward()
optimizer.step()  # here
torch.save(optimizer.state_dict(), f"{{rank}}")
optimizer.load_state_dict(torch.load(f"{{rank}}", "cpu"))
optimizer.step()
"""
        self.fails("rank-error", "addcmul got", self.SETUP + body.format("", "Adagrad"))
        for move, kind in (".cuda()", "Adagrad"), ("", "Adam"):
            self.passes(self.SETUP + body.format(move, kind))

    def test_a_gradient_comes_back_to_the_device_of_its_tensor(self):
        body = """
host.requires_grad_().register_hook(lambda gradient: print(gradient.numpy()))
(host.cuda() * own).sum().backward()
(host.to(own.device, torch.float64) * own).sum().backward()
assert host.grad.tolist() == [2, 2]
dist.all_reduce(host.grad)  # here
"""
        self.fails("shape-invariants", "a tensor on the host", self.SETUP + body, backend="nccl")

    def test_devices_compare_and_print_as_on_gpus(self):
        body = """
cpu, device = torch.device("cpu"), torch.device("cuda", rank)
assert host.device == cpu != device == own.device != torch.device("cuda", 1 - rank)
assert device != torch.device("cuda") and device != "cpu" and len({cpu, device, own.device}) == 2
assert (str(device), f"{own.device}", str(cpu)) == (f"cuda:{rank}", f"cuda:{rank}", "cpu")
assert repr(device) == f"device(type='cuda', index={rank})" and host.to(str(device)).is_cuda
import copy, pickle
for again in copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)):
    assert device == again(device) != cpu and again(device).index == rank
assert copy.deepcopy({"device": cpu})["device"] != device
"""
        self.passes(self.SETUP + body, backend="nccl")

    def test_a_tensor_that_a_library_may_have_moved_is_not_judged(self):
        library = """
        import torch
        def to_gpu(x): return x.cuda() if torch.cuda.is_available() else x
        def to_host(x): return x.to("cpu")
        """
        self.write(library, None, "site-packages/library.py")
        for call, line in (
            ("add", "own + library.to_gpu(host)"),
            ("add", "host + library.to_host(own) * 2"),
            ("NumPy", "library.to_host(own).double().numpy()"),
            ("sub", f"host - own.to({UNPLACED}.device).exp()"),
        ):
            run = self.passes(LIBRARY + self.SETUP + line, backend="nccl")
            self.assertIn(f"whether {call} at train.py:9 got", str(run["not_covered"]))
