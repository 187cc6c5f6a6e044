"""Seeded TorchRec programs that are right: random tables, plans, dense layers and loops."""

import random

from launch_models import MODELS

READERS = {
    "by_name": 24,
    "lambda net, out: torchrec.KeyedTensor.regroup([out], [KEYS])[0]": 24,
    "lambda net, out: out.values().view(-1, 3, 8).sum(1)": 8,
    "lambda net, out: torch.tanh(out.values()).view(-1, 3, 8).amax(1)": 8,
    "lambda net, out: nn.functional.dropout(out.values(), 0.3).view(-1, 3, 8).mean(1)": 8,
    "lambda net, out: (lambda x: (x.mT @ x).flatten(1))(out.values().view(-1, 3, 8))": 64,
    "lambda net, out: nn.functional.layer_norm(out.values(), [24]).view(-1, 3, 8).sum(1)": 8,
}
LAYERS = [
    "nn.Linear({0}, {0})",
    "nn.ReLU()",
    "nn.ReLU(inplace=True)",
    "nn.GELU()",
    "nn.Dropout(0.2)",
    "nn.BatchNorm1d({0})",
    "nn.LayerNorm({0})",
    "nn.Softmax(1)",
    "torchrec.modules.crossnet.CrossNet({0}, 2)",
]
PLACES = ["ROWS", "COPY", "on(0)", "on(1)", "on(2)", "plans.column_wise([0, world - 1])"]


def program(draw):
    pooling = draw.choice(["SUM", "SUM", "MEAN"])
    places = draw.choices(PLACES, k=3)
    if pooling == "MEAN" and "ROWS" in places:
        places = ["ROWS"] * 3  # TorchRec would divide the others twice.
    is_weighted = pooling == "SUM" and draw.random() < 0.3
    reader, width = draw.choice(list(READERS.items()))
    layers = [f"nn.Linear({width}, 6)"]
    layers += [each.format(6) for each in draw.sample(LAYERS, draw.randint(0, 4))]
    if "nn.ReLU(inplace=True)" in layers:  # Other layers may need their output to go backward.
        layers.insert(1, layers.pop(layers.index("nn.ReLU(inplace=True)")))
    rows, scale = draw.choice([23, 23, 1000, 200_000]), draw.choice([1e-3, 0.3, 3.0])
    return f"""
torch.manual_seed({draw.getrandbits(30)} + rank)
sparse = bags(meta, {is_weighted}, rows={rows}, pooling=torchrec.PoolingType.{pooling},
              weight_init_min={-scale}, weight_init_max={scale})
fuse(sparse, torch.optim.{draw.choice(["SGD", "Adagrad"])})
net = Net(sparse, nn.Sequential({", ".join(layers)}, nn.Linear(6, 1)), {reader})
model = shard(net, sparse=plan_of(sparse, dict(zip(KEYS, [{", ".join(places)}]))))
make = lambda: batch({rows}, {draw.choice([2, 5, 33])}, weighted={is_weighted})
with torch.autocast("cpu", enabled={draw.random() < 0.15}):
    train(model, {draw.randint(1, 2)}, make)
if {draw.random() < 0.3}:
    with torch.no_grad():
        model.eval()(make())
"""


def script(seed, count):
    """Several programs in turn, which saves starting ranks for each."""
    draw = random.Random(seed)
    start = MODELS + "import torchrec.modules.crossnet\n"
    return start + "".join(program(draw) for _ in range(count))
