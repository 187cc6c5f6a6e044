"""`python -m shardsim`: converts checkpoints between TorchRec's format and shardsim's."""

import argparse
import json
import sys

import shardsim
from shardsim.errors import EXPECTED, failure_of
from shardsim.protocol import Json

_EXAMPLES = """examples:
  python -m shardsim from-torchrec saved-8 --scenario model.toml --out ours
  python -m shardsim to-torchrec ours --out theirs

To move TorchRec's checkpoint to another world size, give it to `shardsim reshard` as it is.

exit status: 0 converted, 2 bad input, 3 the environment lacks something"""


def _parser() -> argparse.ArgumentParser:
    style: Json = {"epilog": _EXAMPLES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("python -m shardsim", description=__doc__, **style)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=summary, description=summary, **style)
        each.add_argument("source", metavar="DIR", help="the checkpoint to read")
        each.add_argument("--out", required=True, metavar="DIR", help="a new or empty directory")
        each.add_argument("--json", action="store_true", help="print one JSON document")
        return each

    inward = command("from-torchrec", "Convert a torch.distributed.checkpoint folder to shardsim's")
    inward.add_argument("--scenario", required=True, metavar="FILE", help="the model's scenario")
    inward.add_argument(
        "--step",
        type=int,
        metavar="N",
        help="the step count, which TorchRec saves only for MCH; Adam's includes evaluations",
    )
    outward = command("to-torchrec", "Convert a shardsim checkpoint to torch.distributed's")
    outward.add_argument(
        "--module",
        action="append",
        default=[],
        metavar="[TABLE=]PATH",
        help="where tables are in the model, if the checkpoint is not from TorchRec; repeatable",
    )
    return parser


def _progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        print(f"\r{done} of {total} shards", end="\n" if done == total else "", file=sys.stderr)


def _convert(arguments: argparse.Namespace) -> Json:
    if arguments.command == "from-torchrec":
        return shardsim.checkpoint_from_torchrec(
            arguments.source, arguments.scenario, arguments.out, arguments.step, _progress
        )
    modules = {table: path for table, _, path in (m.rpartition("=") for m in arguments.module)}
    return shardsim.checkpoint_to_torchrec(arguments.source, arguments.out, modules, _progress)


def main() -> int:
    arguments = _parser().parse_args()
    try:
        result = _convert(arguments)
    except EXPECTED as error:
        failure = failure_of(error, "Use the Python that you train with.")
    else:
        if arguments.json:
            print(json.dumps({"format": 1, "ok": True} | result))
            return 0
        for table in result["tables"]:
            residents = f", {table['residents']} resident ids" if "residents" in table else ""
            print(f"table {json.dumps(table['name'])}: {table['shards']} shards{residents}")
        print(f"{result['carried']} other entries carried; wrote {arguments.out}")
        for warning in result["warnings"]:
            print(f"warning: {warning}", file=sys.stderr)
        return 0
    if arguments.json:
        failure["message"] = failure["cause"]
        print(json.dumps({"format": 1, "ok": False, "error": failure}))
    else:
        print(f"error: {failure['cause']}\n  {failure['remedy']}", file=sys.stderr)
    return 2 if failure["kind"] == "input" else 3


if __name__ == "__main__":
    sys.exit(main())
