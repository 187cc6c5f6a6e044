"""Each mistake is found at its line, and its nearest legal form passes."""

import textwrap

from launch_case import UNPLACED, LaunchCase

BOTH = "cpu:gloo,cuda:nccl"


class Mismatches(LaunchCase):
    def test_members_must_agree(self):
        for difference, call in {
            "operator": "dist.all_reduce(x, dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)",
            "root": "dist.broadcast(x, int(rank == 1))",
            "dtype": "dist.all_reduce(x.int() if rank == 1 else x)",
            "shape": "dist.all_reduce(x.view(3, 2) if rank == 1 else x)",
            "operation": "dist.barrier() if rank == 1 else dist.all_reduce(x)",
            "number of tensors": "dist.all_reduce_coalesced([x] + [x + 1] * (rank == 1))",
        }.items():
            body = f"x = torch.ones(2, 3)\n{call}  # here"
            finding = self.fails("collective-match", f"in the {difference} of", body, world=3)
            self.assertEqual(finding["where"][0]["rank"], 1)
            self.assertLess(*map(finding["message"].index, ["rank 1:", "ranks 0, 2:"]))

    def test_a_scalar_matches_a_vector_of_one(self):
        self.passes("dist.broadcast(torch.zeros(1) if rank else torch.tensor(5.0), 0)")

    def test_members_must_lay_a_tensor_out_alike(self):
        body = "x = torch.ones(3, 2).t()\ndist.all_reduce(x.contiguous() if {} else x)"
        self.fails("collective-match", "axes in memory", body.format("rank"))
        self.passes(body.format("False"))

    def test_a_short_all_to_all_has_both_counts(self):
        body = """
        out = torch.zeros(4 + rank)
        dist.all_to_all_single(out, torch.ones(4), [2 + rank, 2], [2, 2])  # here
        """
        self.fails(
            "collective-match", "0 sends float32[2] to rank 1, which expects float32[3]", body
        )

    def test_a_send_must_fit_its_receive(self):
        body = """
        if rank == 0:
            dist.send(torch.ones(3), 1)  # here
        else:
            dist.recv(torch.ones(4), 0)  # here
        """
        self.fails("collective-match", "sends float32[3] to rank 1, which expects float32[4]", body)

    def test_groups_must_be_made_by_all_and_in_one_order(self):
        body = (
            "for team in [[0, 1], [1, 2]][:: -1 if rank else 1]:\n    dist.new_group(team)  # here"
        )
        self.fails("collective-match", ["new_group([0, 1])", "new_group([1, 2])"], body, world=3)
        body = "if rank < 2:\n    dist.barrier(dist.new_group([0, 1], {}))"
        self.fails("collective-match", "rank 2: no such call", body.format(""), world=3)
        self.passes(body.format("use_local_synchronization=True"), world=3)

    def test_ranks_must_meet_at_one_port_with_their_own_ranks(self):
        start = "import os, torch.distributed as dist\nrank = int(os.environ['RANK'])\n"
        call = "dist.init_process_group('gloo', f'tcp://localhost:{%s}', rank=%s, world_size=2)"
        body = start + call % ("700 + rank", "rank")
        self.fails("collective-match", ["port 700", "port 701"], body, backend=None)
        body = start + call % ("700", "0")
        self.fails(
            "collective-match", "rank 1 called init_process_group as rank 0", body, backend=None
        )

    def test_calls_in_crossed_orders_are_a_warning(self):
        body = """
        def first(): dist.all_reduce(torch.ones(1))
        def second(): dist.all_reduce(torch.zeros(1))
        for call in [first, second][:: -1 if rank else 1]: call()
        """
        self.assertEqual(
            [each["kind"] for each in self.passes(body)["warnings"]], ["crossed-calls"]
        )


class Hangs(LaunchCase):
    def test_a_rank_that_has_finished_is_named_with_its_last_call(self):
        body = """
        dist.barrier()  # here
        if rank == 0:
            dist.all_reduce(torch.ones(2))  # here
        """
        words = [
            "rank 0 waits in all_reduce(SUM) of float32[2]",
            "ranks 1-2: finished after barrier",
        ]
        self.fails("no-deadlock", words, body, world=3)

    def test_an_extra_call_is_traced_back_to_where_the_ranks_lost_step(self):
        body = """
        if rank == 0:
            dist.all_reduce(torch.ones(1))  # here
        for step in range(3):
            dist.all_reduce(torch.ones(1))  # here
        """
        self.fails("no-deadlock", "lost step earlier", body)

    def test_a_cycle_across_groups_shows_each_wait(self):
        body = """
        groups = [dist.new_group([r, (r + 1) % 3]) for r in range(3)]
        dist.barrier(groups[rank])  # here
        dist.barrier(groups[rank - 1])
        """
        words = ["rank 0 waits in barrier, call 1 of the group of ranks 0-1", "rank 2: waiting in"]
        self.fails("no-deadlock", words, body, world=3)

    def test_a_send_ends_only_once_it_is_received(self):
        body = "x = torch.ones(1)\ndist.send(x, 1 - rank)  # here\ndist.recv(x, 1 - rank)"
        self.fails("no-deadlock", "rank 0 waits in send of float32[1] to rank 1", body)

    def test_nccl_runs_a_pairs_calls_in_order_unless_they_are_batched(self):
        start = "x, y = torch.ones(1) * rank, torch.ones(1)\n"
        end = "\nfor work in works: work.wait()\nassert y == 1 - rank"
        apart = start + "works = [dist.isend(x, 1 - rank), dist.irecv(y, 1 - rank)]" + end
        self.passes(apart)
        self.fails("no-deadlock", "batch_isend_irecv", apart, backend="nccl")
        pairs = "[dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, y, 1 - rank)]"
        self.passes(start + f"works = dist.batch_isend_irecv({pairs})" + end, backend="nccl")

    def test_a_pairs_handle_on_gloo_is_good_for_one_wait(self):
        start = "x = torch.ones(1)\nwork = (dist.irecv if rank else dist.isend)(x, 1 - rank)\n"
        self.fails("no-deadlock", "waited twice", start + "work.wait()\nwork.wait()  # here")
        self.fails("happens-before", "dropped the handle", start + "del work\ndist.barrier()")
        self.fails("rank-error", "has no future", start + "work.get_future()  # here")
        poll = start + "while not work.is_completed(): pass\nwork.wait()"
        self.fails("no-deadlock", "made no progress", poll, "--timeout", 2)
        self.passes(poll, backend="nccl")

    def test_a_call_that_no_one_joins_is_a_hang_even_if_nothing_waits_for_it(self):
        body = "if rank: dist.all_reduce(torch.ones(1), async_op=True)  # here"
        self.fails("no-deadlock", "rank 1 waits in all_reduce", body)

    def test_a_key_that_no_one_sets(self):
        body = """
        store = dist.TCPStore("localhost", 1234, world, rank == 0)
        store.set(f"ready {rank}", "yes")
        store.get(f"ready {rank + 1}")  # here
        """
        self.fails("no-deadlock", ["rank 1 waits in a store", "ready 2"], body)

    def test_a_rank_that_spins_or_polls_is_reported_with_its_stack(self):
        for wait in ["pass", "time.sleep(0.01)", "os.read(os.pipe()[0], 1)"]:
            body = f"""
            def prepare():
                while True: {wait}  # here
            if rank == 1: prepare()
            dist.barrier()  # here
            """
            words = ["rank 1 made no progress in 2.0 s", "in prepare", "rank 0 waits in barrier"]
            self.assertEqual(self.fails("no-deadlock", words, body, "--timeout", 2)["ranks"], [1])

    def test_ranks_may_wait_for_each_other_outside_the_simulator(self):
        body = """
        import fcntl, threading
        if rank == 0:
            while not os.path.exists("ready"): time.sleep(0.01)
            os.mkfifo("pipe")
        else:
            time.sleep(0.05)
            open("ready", "w").close()
        dist.barrier()
        with open("pipe", "w" if rank else "r") as pipe:
            pipe.write("word") if rank else print(pipe.read())
        def later():
            time.sleep(0.2)
            dist.all_reduce(torch.ones(1))
        side = dist.new_group()
        if rank == 0:
            thread = threading.Thread(target=later)
            thread.start()
            dist.barrier(side)
            thread.join()
        else:
            later()
            dist.barrier(side)
        """
        self.assertEqual(self.passes(body)["output"], "word\n")


class Errors(LaunchCase):
    def test_the_first_cause_is_shown_and_not_its_echo(self):
        body = """
        try:
            assert rank != 1, "bad batch"  # here
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()
        """
        finding = self.fails("rank-error", "rank 1 raised AssertionError: bad batch", body, world=3)
        self.assertEqual(finding["ranks"], [1])

    def test_an_error_that_is_handled_is_not_the_cause(self):
        body = """
        try:
            next(iter([]))
        except StopIteration:
            if rank: dist.barrier()  # here
        """
        self.fails("no-deadlock", "rank 1 waits in barrier", body)

    def test_every_way_to_end_badly(self):
        for words, line in {
            "exited with status 3": "sys.exit(3)",
            "no data": "sys.exit('no data')",
            "exited with status 4": "os._exit(4)",
            "signal 11": "import ctypes; ctypes.string_at(0)",
            "signal 6": "os.abort()",
            "raised KeyboardInterrupt": "raise KeyboardInterrupt",
        }.items():
            body = f"if rank == 1:\n    {line}  # here\ndist.barrier()"
            self.assertEqual(self.fails("rank-error", words, body)["ranks"], [1])
        self.fails("rank-error", "signal 9", "if rank: os.kill(os.getpid(), 9)\ndist.barrier()")
        self.fails("rank-error", "SyntaxError", "x = (  # here")
        self.fails("rank-error", "AssertionError", "assert torch.ones(2).cuda().sum() == 5  # here")

    def test_a_clean_exit_is_no_error(self):
        self.passes("dist.barrier()\nos._exit(0) if rank else sys.exit()")

    def test_what_cannot_be_simulated_is_unchecked_by_name(self):
        body = "try: dist.rpc.init_rpc('a')\nexcept: pass"
        self.is_unchecked("unsupported-call", "torch.distributed.rpc.init_rpc", body)
        self.is_unchecked("unsupported-call", '"ucc"', "", backend="ucc")
        self.is_unchecked(
            "unsupported-call", "ProcessGroupGloo", "dist.ProcessGroupGloo(None, 0, 1)"
        )
        self.is_unchecked("needs-gpu", "needed a GPU", "torch.cuda.CUDAGraph().capture_begin()")
        self.is_unchecked("init_process_group", "nothing to check", "print(1)", backend=None)
        body = "import torch.distributed as d\nd.init_process_group('gloo', rank=0, world_size=1)"
        self.is_unchecked("--world", "in a world of 2", body, backend=None)


class Races(LaunchCase):
    START = """
x, out = torch.ones(4, dtype=torch.{dtype}), torch.zeros(4 * world, dtype=torch.{dtype})
alias = x.numpy()
work = dist.all_gather_into_tensor(out, x, async_op=True)  # here
"""

    def test_a_buffer_in_flight_must_be_left_alone(self):
        for dtype, words, line in [
            ("float32", "read, in sum, the output", "out[2:].sum()"),
            ("int64", "read, in item,", "int(out[0])"),
            ("bool", "read, in tolist,", "out.tolist()"),
            ("uint8", "read, in __repr__,", "print(out)"),
            ("float32", "read, in numpy,", "out.numpy()"),
            ("float32", "read, in tensor,", "torch.tensor([out[0], out[1]])"),
            ("float32", "read, in cat,", "torch.cat([x, out])"),
            ("float32", "wrote, in mul_, the input", "x.mul_(1)"),
            ("float32", "wrote, in add, the input", "torch.add(x, 0, out=x)"),
            ("float32", "wrote, in all_reduce, the output", "dist.all_reduce(out)"),
            ("float32", "read, in", "with torch.inference_mode(): out.to(torch.int32)"),
            ("float32", "had written the input", "alias[0] = 7; work.wait()"),
        ]:
            body = self.START.format(dtype=dtype) + f"{line}  # here\nwork.wait()"
            self.fails("happens-before", words, body)

    def test_its_shape_its_neighbours_and_its_input_may_be_used(self):
        body = """
        grid = torch.zeros(4, 2)
        column = dist.all_gather([grid[:2, 0], grid[2:, 0]], x[:2], async_op=True)
        grid[:, 1] += x.sum() + out.numel()
        views = out.view(2, -1).t().chunk(2), torch.zeros_like(out), out.new_ones(1), out.detach()
        while not column.is_completed(): pass
        assert grid[:, 0].sum() == 4
        assert work.get_future().then(lambda done: sum(done.value()).sum()).wait() == 8
        work = dist.all_reduce(x, async_op=True)
        dist.barrier()
        assert x[0] == 2
        """
        run = self.passes(
            self.START.format(dtype="float32") + textwrap.dedent(body), "--schedules", 6
        )
        self.assertEqual(run["warnings"], [])

    def test_a_future_is_not_a_wait(self):
        body = self.START.format(dtype="float32") + "future = work.get_future()\nout + 1  # here"
        self.fails("happens-before", "read, in add,", body)

    def test_a_gradient_hook_that_does_not_wait(self):
        body = """
        model = torch.nn.Linear(2, 2, bias=False)
        def average(p): dist.all_reduce(p.grad, async_op=True)  # here
        model.weight.register_post_accumulate_grad_hook(average)
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()  # here
        """
        self.fails("happens-before", "the output of all_reduce", body)

    def test_a_call_that_is_never_waited_for_is_a_warning(self):
        run = self.passes("dist.all_reduce(torch.ones(1), async_op=True)")
        self.assertEqual([each["kind"] for each in run["warnings"]], ["never-waited"])

    def test_schedules_must_agree_unless_the_script_never_repeats_itself(self):
        body = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        x = torch.zeros(1)
        if dist.get_rank(): dist.send(x, 0)
        else: print([dist.recv(x) for _ in range(3)], {})
        """
        options = {"world": 4, "backend": None}
        finding = self.fails(
            "happens-before", "rank 0 prints", body.format(""), "--schedules", 12, **options
        )
        self.assertIn("--schedules", finding["replay"])
        run = self.passes(body.format("__import__('os').getpid()"), "--schedules", 3, **options)
        self.assertIn("not compared", str(run["not_covered"]))

    def test_a_file_that_is_read_without_a_barrier_fails_under_some_schedule(self):
        body = """
        names = [str(os.getpid())]
        dist.broadcast_object_list(names)
        name = names[0]
        if rank == 0: open(name, "w").close()
        {}
        open(name).close()
        """
        self.fails("rank-error", "FileNotFoundError", body.format(""), "--schedules", 12)
        self.assertEqual(
            self.passes(body.format("dist.barrier()"), "--schedules", 12)["warnings"], []
        )

    def test_it_is_a_warning_where_an_old_file_hides_it(self):
        body = "if rank == 0: torch.save(1, 'm.pt')\n{}\ntorch.load('m.pt')"
        self.assertEqual(self.passes(body.format("dist.barrier()"))["warnings"], [])
        (warning,) = self.passes(body.format(""))["warnings"]
        self.assertIn("m.pt and rank 1 reads it", warning["message"])
        for move in ["os.replace", "__import__('shutil').copy"]:
            moved = body.replace("1, 'm.pt')", f"1, 'new'); {move}('new', 'm.pt')")
            self.assertEqual(self.passes(moved.format(""))["warnings"][0]["kind"], "file-race")


class Buffers(LaunchCase):
    def test_a_real_backends_rules_hold(self):
        start = "x, big, SUM = torch.ones(4), torch.ones(8), dist.ReduceOp.SUM\n"
        for backend, words, line in [
            ("gloo", "a strided view", "dist.all_reduce(big[::2])"),
            ("nccl", "needs a contiguous tensor", "dist.all_reduce(big.view(2, 4).t())"),
            ("gloo", "overlaps its output", "dist.all_to_all_single(x, x)"),
            ("nccl", "overlaps its output", "dist.all_gather_into_tensor(big, big[2:6])"),
            ("gloo", "outputs that share memory", "dist.all_gather([x + 0] * 2, x)"),
            ("gloo", "does not take int16", "dist.broadcast(x.short(), 0)"),
            ("nccl", "has no BOR of int32", "dist.all_reduce(x.int(), dist.ReduceOp.BOR)"),
            ("gloo", "has no AVG of int32", "dist.all_reduce(x.int(), dist.ReduceOp.AVG)"),
            ("gloo", "needs 2 output tensors", "dist.all_gather([x + 0], x)"),
            ("nccl", "got an output of float32[7]", "dist.all_gather_into_tensor(big[:7], x)"),
            ("gloo", "split sizes [1, 2]", "dist.all_to_all_single(x + 0, x, [2, 2], [1, 2])"),
            ("nccl", "needs a source", "dist.recv(x)"),
        ]:
            self.fails("shape-invariants", words, f"{start}{line}  # here", backend=backend)

    def test_with_both_backends_a_tensor_on_the_gpu_is_held_to_nccls_rules(self):
        start = "x = torch.ones(2, 2, dtype=torch.int32).cuda()\n"
        for words, call in [
            ("has no BOR of int32", "dist.all_reduce({}, dist.ReduceOp.BOR)"),
            ("needs a contiguous tensor", "dist.all_reduce({}.t())"),
        ]:
            for backend in BOTH, "undefined":
                body = start + call.format("x") + "  # here"
                self.fails("shape-invariants", words, body, backend=backend)
            body = start + call.format("torch.cat([x, x])") + "  # here"
            self.fails("shape-invariants", words, body, backend=BOTH)
            self.passes(start + call.format("x.to(torch.device('cpu'))"), backend=BOTH)

    def test_with_both_backends_a_tensor_on_the_host_is_held_to_gloos_rules(self):
        body = "dist.all_reduce(torch.ones(2).int(), dist.ReduceOp.AVG)  # here"
        self.fails("shape-invariants", "on gloo has no AVG", body, backend=BOTH)
        for no_wait in "torch.cuda.synchronize()", "dist.barrier(device_ids=[rank])":
            body = f"x = torch.ones(2); dist.all_reduce(x, async_op=True); {no_wait}; print(x)"
            self.fails("happens-before", "all_reduce", body, backend=BOTH)

    def test_with_both_backends_ranks_must_choose_the_same(self):
        start = "x = [torch.nn.Linear(1, 1).bias.data, torch.ones(1), torch.ones(1).cuda()][rank]\n"
        body = start + "dist.broadcast(x, 0)  # here"
        self.fails("collective-match", ["the backend", "on nccl"], body, backend=BOTH, world=3)
        self.passes(body, backend=BOTH)
        body = "dist.send(torch.ones(1).cuda(), 0) if rank else dist.recv(torch.ones(1), 1)  # here"
        self.fails(
            "collective-match", "on nccl to rank 0, which expects it on gloo", body, backend=BOTH
        )
        body = "dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1).cuda())  # here"
        self.fails("shape-invariants", "both the host and a GPU", body, backend=BOTH)

    def test_without_a_backend_a_script_gets_nccl_alone_if_it_uses_gpus(self):
        gpu, host = "torch.cuda.set_device(rank)\n", "dist.all_reduce(torch.ones(2))\n"
        run = self.passes(host + "dist.monitored_barrier()", backend="undefined")
        self.assertEqual(run["warnings"], [])
        self.assertIn("names no backend", str(run["not_covered"]))
        self.fails(
            "shape-invariants",
            "does not exist",
            gpu + "dist.monitored_barrier()",
            backend="undefined",
        )

    def test_a_script_for_gpus_must_not_give_nccl_a_tensor_on_the_host(self):
        host = "x = torch.ones(2); print(x); dist.all_reduce(x)  # here\n"
        for gpu in (
            "torch.cuda.set_device(rank)\n",
            "torch.nn.Linear(1, 1).cuda()\n",
            "dist.init_device_mesh('cuda', (world,))\n",
            "with torch.cuda.device(rank): pass\n",
            "torch.save(torch.ones(1), str(rank)); torch.load(str(rank), map_location='cuda')\n",
            "dist.barrier(device_ids=[rank])\n",
            "torch.cuda.Stream(rank)\n",
            "import torchrec; torchrec.JaggedTensor.empty().to(f'cuda:{rank}')\n",
        ):
            for backend in "undefined", "nccl":
                for body in gpu + host, host + gpu:
                    self.fails("shape-invariants", "a tensor on the host", body, backend=backend)
            self.passes(host + gpu + host, backend=BOTH)
        for move in ".to('cuda')", ".cuda()":
            body = f"import tensordict; tensordict.TensorDict(x=torch.ones(1)){move}\n" + host
            self.fails("shape-invariants", "a tensor on the host", body, backend="nccl")
        for start in "", "torch.amp.GradScaler(enabled=False)\n":
            (warning,) = self.passes(start + host, backend="nccl")["warnings"]
            self.assertEqual(warning["kind"], "host-tensor")

    def test_a_tensor_from_before_the_group_is_on_the_host(self):
        for backend in "'nccl'", "":
            body = f"""
            import torch, torch.distributed as dist
            x = torch.ones(2)
            dist.init_process_group({backend})
            torch.cuda.set_device(dist.get_rank())
            dist.all_reduce(x)  # here
            """
            self.fails("shape-invariants", "a tensor on the host", body, backend=None)

    def test_a_model_that_was_never_moved_is_refused_by_ddp_on_nccl(self):
        start = "torch.cuda.set_device(rank); DDP = torch.nn.parallel.DistributedDataParallel\n"
        body = start + "DDP(torch.nn.Linear(2, 2))  # here"
        self.fails("shape-invariants", "a tensor on the host", body, backend="nccl")
        self.passes(body, backend=BOTH)
        for arguments in (
            "torch.nn.Linear(2, 2), device_ids=[rank]",
            "torch.nn.Sequential(torch.nn.Linear(2, 2).cuda(), torch.nn.Linear(2, 2))",
        ):
            body = start + f"DDP({arguments})  # here"
            self.fails("rank-error", "parameters on the host", body, backend=BOTH)

    def test_a_metric_that_was_never_moved_is_refused_by_nccl(self):
        body = """
        import torchmetrics
        torch.cuda.set_device(rank)
        metric = torchmetrics.MeanMetric(){}
        metric.update(1.0)
        metric.compute()  # here
        """
        self.fails("shape-invariants", "a tensor on the host", body.format(""), backend="nccl")
        self.passes(body.format(".cuda()"), backend="nccl")

    def test_a_host_tensor_is_known_however_it_was_made_or_its_call_is_not_covered(self):
        start = "import numpy; torch.cuda.set_device(rank); torch.save(torch.ones(2), str(rank))\n"
        for made in (
            "torch.Tensor([1, 2])",
            "torch.LongTensor([1])",
            "__import__('copy').deepcopy(torch.nn.Linear(2, 2)).bias.data",
            "torch.from_numpy(numpy.ones(2))",
            "torch.load(str(rank), map_location='cpu')",
            "torch.nn.Linear(2, 2)(torch.ones(2)).detach()",
            "next(iter(torch.utils.data.DataLoader(range(4))))",
        ):
            body = start + f"dist.all_reduce({made})  # here"
            self.fails("shape-invariants", "a tensor on the host", body, backend="nccl")
        run = self.passes(start + f"dist.all_reduce({UNPLACED})", backend="nccl")
        self.assertIn("whether all_reduce at train.py:7 got tensors", str(run["not_covered"]))

    def test_a_tensor_that_a_library_would_move_to_the_gpu_is_not_on_the_host(self):
        body = """
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from torch.distributed.tensor import DTensor
        class Counting(torch.nn.Linear):
            def forward(self, batch):
                dist.all_reduce(batch["x"].sum())
                return super().forward(batch["x"])
        mesh = dist.init_device_mesh("cuda", (world,))
        for model in (
            torch.nn.parallel.DistributedDataParallel(Counting(2, 2).cuda(), device_ids=[rank]),
            fully_shard(Counting(2, 2), mesh=mesh),
            FullyShardedDataParallel(Counting(2, 2), device_id=rank),
        ):
            model(batch={"x": torch.ones(2)})
        dist.all_reduce(DTensor.from_local(torch.ones(2), mesh).to_local())
        from tensordict import TensorDict
        dist.all_reduce(TensorDict({"x": torch.ones(2)}).to(torch.device("cuda", rank))["x"])
        @torch.jit.script
        def beside(x: torch.Tensor, other: torch.Tensor): return x.to(other.device)
        dist.all_reduce(beside(torch.ones(2), torch.ones(2).cuda()))
        hosts = torch.ones(2), torch.ones(2)
        torch.set_default_device("cuda")
        dist.all_reduce(torch.as_tensor(hosts[0])), dist.all_reduce(torch.tensor(hosts[1]))
        """
        self.assertEqual(self.passes(body, backend="nccl")["warnings"], [])

    def test_with_both_backends_a_call_that_depends_on_an_unknown_device_is_unchecked(self):
        start = f"x = {UNPLACED}.view(2, 2)\n"
        both = {"backend": BOTH}
        for call in (
            "dist.all_reduce(x, dist.ReduceOp.BOR)",
            "dist.all_reduce(x, dist.ReduceOp.AVG)",
            "dist.scatter(x.t(), None if rank else [x.clone().t(), x.clone().t()])",
            "dist.recv(x, 0) if rank else dist.send(x, 1)",
        ):
            self.is_unchecked("unknown-device", ".cpu() or .cuda()", start + call, **both)
        start_on_host = "x, gpu = torch.ones(2).int(), torch.ones(2).cuda().device\n"
        for move in "x.to(str(gpu))", "x.to(gpu) if x.device != gpu else x":
            body = start_on_host + f"dist.all_reduce({move}, dist.ReduceOp.BOR)"
            self.fails("shape-invariants", "nccl has no BOR", body, **both)
        # The script skips a move to an unknown device, which it takes for the host.
        body = start + "y = torch.ones(2).int()\nif y.device != x.device: y = y.to(x.device)\n"
        body += "dist.all_reduce(y, dist.ReduceOp.BOR)"
        self.is_unchecked("unknown-device", "all_reduce", body, **both)
        self.passes(start + "dist.all_reduce(x)", **both)
        self.passes(start + "dist.all_reduce(x.cpu(), dist.ReduceOp.BOR)", **both)
        self.passes(start + "dist.all_reduce(x.cuda(), dist.ReduceOp.AVG)", **both)
        self.fails("shape-invariants", "int16", start + "dist.all_reduce(x.short())", **both)

    def test_what_only_nccl_takes(self):
        body = """
        torch.set_default_device("cuda")
        big = torch.arange(4.0) + 10 * rank
        dist.all_gather_into_tensor(big, big[2 * rank : 2 * rank + 2])
        assert big.tolist() == [0, 1, 12, 13]
        dist.reduce_scatter_tensor(big[2 * rank : 2 * rank + 2], big)
        assert big[2 * rank : 2 * rank + 2].tolist() == [[0, 2], [24, 26]][rank]
        uneven = [torch.zeros(1), torch.zeros(2)]
        dist.all_gather(uneven, torch.ones(1 + rank))
        assert uneven[1].sum() == 2
        stacked = torch.zeros(2, 3)
        dist.all_gather_into_tensor(stacked, torch.full((3,), rank + 1.0))
        assert stacked[:, 0].tolist() == [1, 2]
        x = torch.tensor([3 + 4 * rank])
        dist.all_reduce(x, dist.ReduceOp.AVG)
        assert x == 5
        x = torch.tensor([1.0 + rank]).to(torch.float8_e4m3fn)
        dist.all_reduce(x)
        assert x.float() == 3
        x = torch.ones(2)
        dist.all_reduce(x, dist._make_nccl_premul_sum(0.5 + rank))
        assert x.tolist() == [2, 2]
        with dist._coalescing_manager(device=torch.device("cuda"), async_ops=True) as batch:
            dist.all_reduce(x), dist.all_reduce(big)
        batch.wait()
        assert x.tolist() == [4, 4]
        """
        self.passes(body, backend="nccl")

    def test_an_error_that_the_script_expects_is_no_finding(self):
        self.passes("try: dist.all_reduce(torch.ones(1).short())\nexcept RuntimeError: pass")
