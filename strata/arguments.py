"""The flags of strata-server."""

import argparse
import re
from pathlib import Path

from msgspec.structs import replace

from strata.flags import Parser, number
from strata.messages import MAX_DRAFTS, RunnerOptions


def depth(text: str) -> int | None:
    return None if text == "auto" else int(number(int, 0, MAX_DRAFTS)(text))


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """A flag that the runner needs has the name of its field in RunnerOptions."""
    parser = Parser(prog="strata-server", description="Serve a model over OpenAI's HTTP API.", allow_abbrev=False)
    defaults = RunnerOptions(model="")
    size, count, share = number(int, 0, 2**30), number(int, 1, 1024), number(float, 0, 1)

    add = parser.add_argument
    add("-m", "--model", required=True, help="a GGUF file, or owner/repo[:quant] on Hugging Face")
    add("-a", "--alias", help="the model's name in replies (the file's name)")
    add("--host", default="127.0.0.1", help="address to listen on (%(default)s)")
    add("--port", type=number(int, 0, 65535), default=8080, help="0 picks a free one (%(default)s)")
    add("-n", "--n-predict", type=number(int, -1), default=-1, help="most tokens in a reply; -1 is no limit (-1)")
    add("--chat-template-file", type=Path, metavar="FILE", help="a Jinja template to use instead of the model's")

    add = parser.add_argument_group("capacity").add_argument
    add("--device", default=defaults.device, help="auto, cpu, cuda or cuda:N (%(default)s)")
    add("-c", "--ctx-size", dest="context", type=size, help="tokens in the KV pool; 0 is the trained size (what fits)")
    add("-np", "--parallel", dest="slots", type=count, default=defaults.slots, help="sequences at once (%(default)s)")
    add("-t", "--threads", type=count, help="CPU threads (about one for each physical core)")
    add("-cram", "--cache-ram", type=size, default=defaults.cache_ram, metavar="MIB",
        help="RAM for checkpoints, and for pages evicted from a GPU (%(default)s)")  # fmt: skip
    add("--vram", type=number(float, 0.5, 2**20), metavar="GIB", help="for the whole process (what is free)")
    add("--plan", dest="plan_only", action="store_true", help="print how memory would be divided, and exit")

    add = parser.add_argument_group("drafts").add_argument
    add("--mtp", type=depth, metavar="N", help=f"drafts for each step: 0 to {MAX_DRAFTS}, or auto (auto)")
    add("-md", "--model-draft", dest="draft_model", metavar="FILE", help="a GGUF file with the model's MTP block")

    add = parser.add_argument_group("experts that do not all fit the GPU").add_argument
    add("--expert-share", type=share, metavar="SHARE", help="of the experts that get GPU slots (as many as fit)")
    add("--hybrid-rows", type=size, metavar="N", help="the largest step in which the CPU takes part (measured)")
    add("--pcie-frac", type=share, metavar="SHARE", help="of the missing experts that is uploaded (measured)")
    add("--prefetch", type=number(int, 0, 64), metavar="N", help="next layer's experts to upload early (measured)")
    add("--deterministic", action="store_true", help="never move an expert, since CPU and GPU round differently")
    add("--expert-profile", metavar="FILE", help="routing counts to start from, or none (the model's, in the cache)")
    add("--expert-profile-save", metavar="FILE", help="where to keep routing counts, or none (likewise)")

    args = parser.parse_args(argv)
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", args.device):
        parser.error(f"argument --device: must be auto, cpu, cuda or cuda:N, not {args.device!r}")
    if args.chat_template_file and not args.chat_template_file.is_file():  # before a long download, not after it
        parser.error(f"argument --chat-template-file: {args.chat_template_file} is not a file")
    return args


def runner_options(args: argparse.Namespace, path: Path) -> RunnerOptions:
    values = {name: getattr(args, name) for name in RunnerOptions.__struct_fields__}
    return replace(RunnerOptions(**values), model=str(path))
