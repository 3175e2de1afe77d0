"""strata-check: its flags and its exit status."""

import argparse
import signal
import sys
from pathlib import Path

import uvloop

from strata.check.checkup import PARTS, Checkup
from strata.check.report import Report
from strata.errors import StrataError
from strata.messages import RunnerOptions
from strata.server import arguments
from strata.server.devices import choose_devices
from strata.util.flags import Parser, add_version_flag
from strata.weights.hub import ModelSource

# The check takes each of the server's flags that reaches the runner, but for those of images and of writing files.
NOT_TAKEN = {"model", "projector", "plan_only", "slot_save_path", "cache_disk", "expert_profile_save"}
NOT_TAKEN |= {"image_min_tokens", "image_max_tokens", "log_file"}
INDIRECT_FLAGS = {"cache_type_k", "cache_type_v", "tensor_split", "split_mode", "main_gpu"}
SERVER_FLAGS = {*RunnerOptions.__struct_fields__, *INDIRECT_FLAGS} - NOT_TAKEN


def part_names(text: str) -> set[str]:
    names = set(text.split(","))
    if not names <= set(PARTS):
        raise argparse.ArgumentTypeError(f"must be some of {','.join(PARTS)}, not {text!r}")
    return names


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(
        prog="strata-check",
        usage="%(prog)s MODEL [flags]",
        description="Check a model on this machine, and print a report to paste into a bug.",
        allow_abbrev=False,
    )
    add_version_flag(parser)
    parser.add_argument("model", metavar="MODEL", help="as for strata-server's --model")
    parser.add_argument("--only", type=part_names, default=set(PARTS), metavar="PARTS", help=f"of {','.join(PARTS)}")
    parser.add_argument("--skip", type=part_names, default=set(), metavar="PARTS", help="parts to leave out")

    server = arguments.make_parser()
    group = parser.add_argument_group("as for strata-server")
    for action in server._actions:  # argparse has no public way to share some of a parser's flags
        if action.dest in SERVER_FLAGS:
            group._add_action(action)
    args = parser.parse_args(argv, namespace=server.parse_args(["--model", ""]))
    if problems := choose_devices(args):
        parser.error(*problems)
    args.kv_bits = arguments.kv_bits(args.cache_type_k, args.cache_type_v)
    args.parts = args.only - args.skip
    if not args.parts:
        parser.error("--only and --skip leave nothing to check")
    return args


def describe_flags(options: RunnerOptions) -> str:
    """The settings that differ from the defaults, however their flags were spelled."""
    defaults = RunnerOptions(options.model)
    names = [name for name in options.__struct_fields__ if getattr(options, name) != getattr(defaults, name)]
    return ", ".join(f"{name}={getattr(options, name)}" for name in names) or "the defaults"


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    report = Report()
    try:
        with ModelSource(args.model) as source:
            source.find(projector=False, download_mtp=not args.draft_model)
            paths = source.fetch()
        options = arguments.runner_options(args, paths.model, mtp=paths.mtp)
        for path in options.expert_profile, options.draft_model, options.model:
            if path:
                report.hide(Path(path).parent, "...")
        checkup = Checkup(options, args.parts, report)
        report.write("strata-check")
        report.fact("settings", describe_flags(options))
        uvloop.run(checkup.run())
    except StrataError as error:
        print(f"strata-check: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if report.failed:
        sys.exit(1)
