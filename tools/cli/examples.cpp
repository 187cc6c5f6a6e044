#include "tools/cli/examples.h"

namespace shardsim::cli {
namespace {

// A test runs them in this order, in a folder that has only model.toml and ratings.csv.
constexpr Example kHelpExamples[] = {
    {"Verify a model on every world size from 1 to 8", "run model.toml --world 1..8"},
    {"Look for races in a pipeline", "run model.toml --set pipeline=prefetch --schedules 20"},
    {"Use your own samples, and get a page to look at",
     "run model.toml --data ratings.csv --html run.html"},
    {"Check only the layout of a world too large to run",
     "run model.toml --world 512 --metadata-only"},
    {"Run on real processes", "run model.toml --backend mpi --world 2"},
    {"Learn whether TorchRec is known to get this model wrong", "run model.toml --as torchrec"},
    {"Judge real TorchRec", "run model.toml --target torchrec"},

    {"See where the shards go on 16 ranks", "plan model.toml --world 16"},
    {"Draw the plan as a page", "plan model.toml --world 16 --html plan.html"},
    {"Try another sharding, and get the plan as JSON",
     "plan model.toml --set 'tables.*.sharding_type=row_wise' --json"},

    {"Search for a minute", "fuzz --seconds 60"},
    {"Keep your model, and vary its world, plan and data",
     "fuzz --around model.toml --world 1..8 --cases 20"},
    {"Watch a known bug being found and shrunk",
     "fuzz --inject mch-global-size-from-local --fail-fast --html fuzz.html"},
    {"Search TorchRec for faults that are not yet known",
     "fuzz --target torchrec --world 1..4 --avoid-known"},

    {"See a real bug caught, and the same run pass without it", "repro mch-global-size-from-local"},
    {"List the known bugs", "repro --list"},

    {"Train for three epochs", "train model.toml --data ratings.csv --epochs 3"},
    {"Log for TensorBoard, and save after each epoch",
     "train model.toml --data ratings.csv --logdir runs/first --save saved"},
    {"Go on from there, on four ranks",
     "train model.toml --data ratings.csv --load saved --world 4"},

    {"Count what a move to six ranks would change",
     "reshard saved --to model.toml --world 6 --dry-run"},
    {"Write one unsharded file for serving",
     "reshard saved --to model.toml --world 1 --out serving"},

    {"Choose a size and an eviction policy for each column of ids",
     "tune-zch ratings.csv --html tuning.html"},
    {"Choose for a given size and world, and write the scenario",
     "tune-zch ratings.csv --feature movie --slots 1024 --world 8 --out tuned.toml"},

    {"Measure the samples' lengths on four ranks",
     "analyze ratings.csv --metric seqlen --out analysis --world 4"},
    {"Plan a model with the measured bag lengths and skew",
     "analyze ratings.csv --metric id_frequency --by-row --out analysis --plan model.toml"},
    {"Share the work between machines: the first of two",
     "analyze ratings.csv --metric seqlen --out shared --num-workers 2 --worker-id 0"},
    {"The second",
     "analyze ratings.csv --metric seqlen --out shared --num-workers 2 --worker-id 1"},
    {"Join their parts", "analyze ratings.csv --metric seqlen --out shared --merge"},
};

}  // namespace

std::span<const Example> help_examples() { return kHelpExamples; }

}  // namespace shardsim::cli
