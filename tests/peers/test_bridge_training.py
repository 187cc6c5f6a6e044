"""`from_torchrec` reads how a model trains now, whatever was changed after it was built."""

import torch
from bridge_support import META, BridgeTest, bag, collection, sequence, with_mch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.nn.utils import parametrize
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupStage

from shardsim import BridgeError, from_torchrec, harness
from shardsim.ranks import Ranks

CPU = torch.device("cpu")
SGD = torch.optim.SGD
RATE = {"learning_rate": 0.25}


def ones(**keys):
    return bag("a", 8, init_fn=torch.nn.init.ones_, **keys)


def positioned(lengths=None, device=CPU):
    lengths = lengths or {"a": 2}
    tables = collection(ones(feature_names=list(lengths)), is_weighted=True)
    positions = PositionWeightedModuleCollection(lengths, device)
    return FeatureProcessedEmbeddingBagCollection(tables, positions)


def positions_of(module):
    return [each for name, each in module.named_parameters() if "position" in name]


class Model(torch.nn.ModuleDict):
    """DistributedDataParallel needs a parameter that learns, beside frozen position weights."""

    def __init__(self, tables):
        super().__init__({"e": tables, "head": torch.nn.Linear(1, 1)})

    def forward(self, batch):
        return self["e"](batch).values().sum() + self["head"](torch.ones(1)).sum()


def job(module, fused=RATE, replicated=False):
    """A model whose table is on rank 0 or on all, its plan, and its sharders."""
    how = sharding_plan.table_wise(0, compute_kernel="fused")
    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 2
    part = sharding_plan.construct_module_sharding_plan(
        collection(ones()),
        {"a": sharding_plan.data_parallel() if replicated else how},
        local_size=world,
        world_size=world,
        device_type="cpu",
    )
    pooled = EmbeddingBagCollectionSharder(fused_params=fused)
    processed = FeatureProcessedEmbeddingBagCollectionSharder(pooled)
    sharders = [pooled, processed, EmbeddingCollectionSharder(fused_params=fused)]
    return Model(module), ShardingPlan({"e": part}), sharders


def shard(module=None, **keys):
    model, plan, sharders = job(module or collection(ones()), **keys)
    return DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)


def fall(model):
    """By how much a gradient of 1 lowers a weight, on the rank that has it."""

    def weight():
        (table,) = [each for key, each in model.state_dict().items() if key.endswith("a.weight")]
        return sum(values[1, 0].item() for _, values in harness.local_shards(table))

    before = weight()
    output = model.module["e"](harness.jagged({"a": [[1]]})).wait()
    (output["a"] if isinstance(output, dict) else output).values().sum().backward()
    return round(before - weight(), 5)


def outcome(model, plan=None, **keys):
    """The first table's keys beside the names of all notes, or the refusal."""
    try:
        result = from_torchrec(model, plan, **keys)
    except BridgeError as error:
        return str(error)
    return result.scenario["tables"][0] | {"notes": [*result.assumed, *result.dropped]}


def unsharded(module, optimizer=None, **keys):
    model, plan, sharders = job(module, **keys)
    return outcome(model, plan, sharders=sharders, optimizer=optimizer)


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


class Halving(CombinedOptimizer):
    def step(self, closure=None):
        for group in self.param_groups:
            group["lr"] /= 2
        super().step(closure)


WRAPPERS = {
    "WarmupOptimizer": lambda inner: WarmupOptimizer(inner, [WarmupStage()], lr=0.5),
    "GradientClippingOptimizer": lambda inner: GradientClippingOptimizer(
        inner, GradientClipping.VALUE, 0.001
    ),
    "Halving": lambda inner: Halving([inner]),
}
# Each is done to the EmbeddingBag of a table, and its key is in the refusal.
EDITS = {
    "padding_idx": lambda each: setattr(each, "padding_idx", 1),
    "max_norm": lambda each: setattr(each, "max_norm", 0.5),
    "scale_grad_by_freq": lambda each: setattr(each, "scale_grad_by_freq", True),
    "mode = max": lambda each: setattr(each, "mode", "max"),
    "dtype = bfloat16": lambda each: each.bfloat16(),
    "shape": lambda each: setattr(each, "weight", torch.nn.Parameter(each.weight[:4])),
    "gradient hooks": lambda each: each.weight.register_hook(torch.zeros_like),
    "has gradient hooks": lambda each: each.weight.register_post_accumulate_grad_hook(print),
    "forward hooks": lambda each: each.register_forward_hook(lambda *all: 0 * all[-1]),
    "backward hooks": lambda each: each.register_full_backward_hook(print),
}


class Rank:
    """Most methods return what the real library did, and then what was imported."""

    def __init__(self, _device):
        pass

    def __call__(self, request):
        method, *arguments = request
        return getattr(self, method)(*arguments)

    def new_rate(self, how, pooled=True):
        model = shard(None if pooled else collection(sequence("a", 8)))
        optimizer = model.fused_optimizer
        if how == "update":
            optimizer.update_hyper_parameters({"lr": 0.75})
        elif how == "weight":
            (optimizer,) = next(model.module["e"].parameters())._in_backward_optimizers
        if how in ("stepped", "pending", "weight"):
            set_rate(optimizer, 0.7)
        if how in ("stepped", "weight"):
            optimizer.step()
        return fall(model), outcome(model, optimizer=optimizer)

    def new_eps(self, in_group):
        model = shard(fused=RATE | {"optimizer": EmbOptimType.EXACT_ADAGRAD, "eps": 1.0})
        for group in model.fused_optimizer.param_groups if in_group else []:
            group["eps"] = 3.0
        if not in_group:
            model.fused_optimizer.update_hyper_parameters({"eps": 3.0})
        model.fused_optimizer.step()
        return fall(model), outcome(model)

    def wrapped(self, name, dense_only=False):
        model = shard()
        layer = {"w": torch.nn.Parameter(torch.ones(1))}
        layer["w"].grad = torch.ones(1)
        dense = KeyedOptimizerWrapper(layer, lambda each: SGD(each, 0.5))
        if dense_only:
            optimizer = CombinedOptimizer([model.fused_optimizer, WRAPPERS[name](dense)])
        else:
            optimizer = WRAPPERS[name](CombinedOptimizer([model.fused_optimizer, dense]))
        optimizer.step()
        return fall(model), outcome(model, optimizer=optimizer)

    def edited(self, name):
        module = collection(ones())
        EDITS[name](module.embedding_bags["a"])
        imported = unsharded(module)
        return fall(shard(module)), imported

    def hooked_after_sharding(self):
        model = shard()
        model.module["e"].register_forward_hook(lambda *_: None)
        noted = outcome(model, sharders=[])
        next(model.module["e"].parameters()).register_hook(torch.zeros_like)
        return fall(model), noted, outcome(model)

    def overridden(self):
        module, fused = collection(ones()), RATE | {"optimizer": EmbOptimType.EXACT_ADAGRAD}
        apply_optimizer_in_backward(SGD, module.parameters(), {"lr": 0.5})
        imported = unsharded(module, fused=fused)
        model = shard(module, fused=fused)
        return [fall(model), fall(model)], imported

    def replicated(self):
        model = shard(fused={"lr": 0.3}, replicated=True)
        results = [fall(model), outcome(model), outcome(model, optimizer=SGD(model.parameters()))]
        apply_optimizer_in_backward(SGD, model.module["e"].parameters(), {"lr": 0.5})
        return *results, outcome(model)

    def positions(self, how):
        """The gradient of the first position is 8, the sum of a row."""
        module = positioned(device=META if how == "meta" else CPU)
        if how == "frozen":
            positions_of(module)[0].requires_grad_(False)
        if how == "meta":
            apply_optimizer_in_backward(SGD, positions_of(module), {"lr": 0.125})
        before = unsharded(module)
        model = shard(module)
        optimizer = SGD(positions_of(model), 0.3) if how in ("own", "frozen") else None
        after = outcome(model, optimizer=optimizer)
        model(harness.jagged({"a": [[1]]})).backward()
        if optimizer:
            optimizer.step()
        return round((1 - positions_of(model)[0][0].item()) / 8, 5), before, after


class AgainstTorchRec(BridgeTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.one, cls.two = Ranks(Rank, 1, 1), Ranks(Rank, 2, 2)
        cls.addClassCleanup(cls.one.close)
        cls.addClassCleanup(cls.two.close)

    def real(self, *request):
        return self.one.ask(request, timeout=300)[0]

    def test_the_rate_is_the_one_that_the_kernel_has_now(self):
        for how, rate, is_pending in [
            ("unchanged", 0.25, False),
            ("stepped", 0.7, False),
            ("weight", 0.7, False),
            ("pending", 0.25, True),
            ("update", 0.75, True),  # The next step() would bring back the old rate.
        ]:
            for pooled in (True, False):
                with self.subTest(how, pooled=pooled):
                    real, table = self.real("new_rate", how, pooled)
                    self.assertEqual((real, table["optimizer"]["learning_rate"]), (rate, rate))
                    self.assertEqual("pending learning rate" in table["notes"], is_pending)
                    self.assertEqual("changed optimizer" in table["notes"], rate != 0.25)

    def test_a_rank_without_a_shard_says_that_it_cannot_read_the_rate(self):
        (_, owner), (_, other) = self.two.ask(("new_rate", "stepped"), timeout=300)
        self.assertEqual(owner["optimizer"]["learning_rate"], 0.7)
        self.assertNotIn("fused optimizer", owner["notes"])
        self.assertIn("fused optimizer", other["notes"])

    def test_other_settings_change_only_by_update_hyper_parameters(self):
        real, table = self.real("new_eps", False)
        self.assertEqual((real, table["optimizer"]["eps"]), (0.25 / (1 + 3), 3))
        real, refusal = self.real("new_eps", True)
        self.assertEqual(real, 0.25 / (1 + 1))
        self.assertIn("ignores eps", refusal)

    def test_every_rank_refuses_a_wrapper_around_a_fused_optimizer(self):
        for name, rate in zip(WRAPPERS, [0.5, 0.25, 0.125], strict=True):
            with self.subTest(name):
                self.assertEqual(self.real("wrapped", name)[0], rate)
                for _, refusal in self.two.ask(("wrapped", name), timeout=300):
                    self.assertIn(name, refusal)
                real, table = self.real("wrapped", name, True)
                self.assertEqual((real, table["optimizer"]["learning_rate"]), (0.25, 0.25))

    def test_sharding_ignores_what_was_done_to_torchs_module(self):
        for name in EDITS:
            with self.subTest(name):
                real, refusal = self.real("edited", name)
                self.assertEqual(real, 0.25)
                self.assertRegex(refusal, name)

    def test_hooks_on_a_sharded_model(self):
        real, table, refusal = self.real("hooked_after_sharding")
        self.assertEqual(real, 0.25)
        self.assertLessEqual({"forward hooks", "sharders"}, set(table["notes"]))
        self.assertIn("gradient hooks", refusal)

    def test_overridden_fused_params_are_listed(self):
        real, table = self.real("overridden")
        self.assertEqual(real, [0.5, 0.5])
        self.assertEqual(table["optimizer"], {"type": "sgd", "learning_rate": 0.5})
        self.assertIn("learning_rate, optimizer in fused_params", table["notes"])

    def test_no_fused_setting_reaches_a_data_parallel_table(self):
        real, refusal, table, late = self.real("replicated")
        self.assertEqual(real, 0)
        before = unsharded(collection(ones()), fused={"lr": 0.3}, replicated=True)
        for each in (refusal, before):
            self.assertIn("does not train it with fused_params", each)
        self.assertIn("fused lr", table["notes"])
        self.assertIn("after sharding", late)

    def test_position_weights_learn_at_their_real_rate(self):
        for how, rate in [("own", 0.3), ("frozen", 0)]:
            with self.subTest(how):
                real, before, after = self.real("positions", how)
                keys = {"max_length": 2, "learning_rate": rate}
                self.assertEqual((real, after["feature_processor"]), (rate, keys))
                self.assertNotIn("position weights", after["notes"])
                if how == "own":
                    self.assertIn("position weights", before["notes"])
                else:
                    self.assertEqual(before["feature_processor"], keys)

    def test_position_weights_take_no_optimizer_in_backward(self):
        real, refusal, _ = self.real("positions", "meta")
        self.assertEqual(real, 0)
        self.assertIn("have an optimizer in backward", refusal)
        module = positioned(device=CPU)
        apply_optimizer_in_backward(SGD, module.parameters(), {"lr": 0.125})
        self.assertIn("have an optimizer in backward", unsharded(module))


class WithoutRanks(BridgeTest):
    def test_features_of_one_table_need_one_length(self):
        lengths = {"x": 2, "y": 9}
        batch = harness.jagged({"x": [[0, 1, 2, 3]], "y": [[4]]})
        with self.assertRaisesRegex(RuntimeError, "out of bounds"):
            PositionWeightedModuleCollection(lengths)(batch)
        self.assertIn("one max_length", unsharded(positioned(lengths)))

    def test_position_weights_take_only_one_plain_sgd(self):
        module = positioned({"x": 2, "y": 2})
        x, y = positions_of(module)
        keyed = [KeyedOptimizerWrapper({f"{n}x": x, f"{n}y": y}, SGD) for n in range(2)]
        for message, optimizer in {
            "Adam on its position weights": torch.optim.Adam([x, y], 0.3),
            "Adagrad on its position weights": torch.optim.Adagrad([x, y], 0.3),
            "SGD with momentum": SGD([x, y], 0.3, momentum=0.5),
            "WarmupOptimizer on its": WRAPPERS["WarmupOptimizer"](keyed[0]),
            "2 optimizers": CombinedOptimizer(keyed),
            "at the rates": SGD([{"params": [x]}, {"params": [y], "lr": 0.5}], 0.3),
            "holds its position weights": SGD([x]),
        }.items():
            with self.subTest(message):
                self.assertIn(message, unsharded(module, optimizer))
        x.requires_grad_(False)
        self.assertIn("at the rates", unsharded(module))
        y.register_hook(torch.zeros_like)
        self.assertIn("gradient hooks", unsharded(module))

    def test_two_features_cannot_share_position_weights(self):
        tables = collection(ones(feature_names=["x", "y"]), is_weighted=True)
        shared = dict.fromkeys("xy", PositionWeightedModule(2))
        module = FeatureProcessedEmbeddingBagCollection(tables, shared)
        self.assertIn("shares position weights", unsharded(module))

    def test_hooks_on_any_part_of_a_collection_are_refused(self):
        processed, remapped = positioned(), with_mch(ones(), LFU_EvictionPolicy())
        remappers = remapped._managed_collision_collection._managed_collision_modules
        for module, part in [
            (processed, processed),
            (processed, processed._feature_processors),
            (remapped, remappers["a"]),
        ]:
            with part.register_full_backward_pre_hook(print):
                self.assertIn("backward hooks", outcome(module))

    def test_a_parametrized_table_is_refused(self):
        module = collection(ones())
        parametrize.register_parametrization(module.embedding_bags["a"], "weight", torch.nn.Tanh())
        self.assertIn("refuses its ParametrizedEmbeddingBag", unsharded(module))

    def test_settings_that_an_optimizer_has_no_use_for_are_listed(self):
        settings = dict.fromkeys(["eps", "beta1", "beta2", "eta"], 0.5)
        for kind, unused in [(EmbOptimType.EXACT_SGD, set(settings)), (EmbOptimType.ADAM, {"eta"})]:
            table = unsharded(collection(ones()), fused=settings | {"optimizer": kind})
            self.assertEqual(settings.keys() & table["notes"], unused)

    def test_a_scheduler_and_an_idle_optimizer_are_listed(self):
        module = positioned()
        optimizer = SGD(module.parameters(), 0.5)
        self.assertNotIn("scheduler", unsharded(module, optimizer)["notes"])
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        notes = unsharded(module, optimizer)["notes"]
        self.assertLessEqual({"scheduler", "ordinary optimizer"}, set(notes))

    def test_imported_position_weights_run(self):
        module = positioned({"a": 64})
        positions_of(module)[0].requires_grad_(False)
        from_torchrec(module, world_size=2).write(self.folder / "frozen.toml")
        self.shardsim("run", "frozen.toml")
