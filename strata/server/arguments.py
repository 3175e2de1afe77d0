"""The flags of strata-server. Those that only llama-server has are in llama_translation.py and llama_flags.py."""

import argparse
import json
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from strata.chat.prompt.defaults import EFFORTS, REASONING_FORMATS, ChatDefaults
from strata.http.options import SAMPLING, Options
from strata.http.sampling_defaults import ModelDefaults
from strata.messages import DEFAULT_SLOTS, MAX_DRAFTS, RunnerOptions, Sampling
from strata.server.command_line import FALSE_WORDS, TRUE_WORDS, CommandLine
from strata.server.devices import devices, gibibytes
from strata.server.llama_translation import add_translated_flags, translate
from strata.server.rope_flags import add_rope_flags
from strata.util.flags import Parser, add_version_flag, log_to_file, number

log = logging.getLogger("strata")

# These are llama-server's cache types, and the bits that each gets here.
CACHE_TYPES = {"f16": 16, "bf16": 16} | dict.fromkeys(("q8_0", "f8_e4m3", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"), 8)
RUNNER_DEFAULTS = RunnerOptions(model="")
SWITCH = argparse.BooleanOptionalAction

# These and the functions below are argparse types. A complaint quotes a function's name: "invalid depth value".
SIZE = number(int, 0, 2**30)
COUNT = number(int, 1, 1024)
SHARE = number(float, 0, 1)
TIMEOUT = number(float, 0, 86400)
IMAGE_TOKENS = number(int, 1, 16384)


def depth(text: str) -> int | None:
    """Parse a number of draft tokens. "auto" is None."""
    return None if text == "auto" else int(number(int, 0, MAX_DRAFTS)(text))


def or_default(parse: Callable[[str], float], default: int | None) -> Callable[[str], float | None]:
    """Extend an argparse type so that -1 leaves the choice to the server."""

    def choose(text: str) -> float | None:
        return default if text == "-1" else parse(text)

    choose.__name__ = parse.__name__
    return choose


def margins(text: str) -> tuple[int, ...]:
    """Parse the value of --fit-target: one number of MiB, or one for each card."""
    return tuple(int(SIZE(margin)) for margin in re.split(r"[,/]+", text))


def on_off_auto(text: str) -> str:
    """Parse a switch that may be left to the server, in any of llama-server's words."""
    words = dict.fromkeys(TRUE_WORDS, "on") | dict.fromkeys(FALSE_WORDS, "off") | {"-1": "auto"}
    return words.get(text, text)


def as_in_a_request(field: str) -> Callable[[str], float]:
    """Return an argparse type that accepts what a request accepts for this field."""

    def number(text: str) -> float:
        try:
            options = msgspec.convert({field: float(text)}, Options, strict=False)
            return getattr(options, field)
        except msgspec.ValidationError as error:
            raise argparse.ArgumentTypeError(str(error).partition(" - at ")[0].lower()) from None

    return number


def json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError
    return value


def keys(text: str, separator: str = ",") -> list[str]:
    """Parse API keys. An empty list would leave the server open, so it is an error. No complaint repeats a key."""
    found = [key.strip() for key in text.split(separator) if key.strip()]
    if not found or not all(key.isascii() and key.isprintable() for key in found):
        raise argparse.ArgumentTypeError("needs at least one key, in printable ASCII")
    return found


def key_file(path: str) -> list[str]:
    """Read API keys from a file that has one on each line, and comments after `#`."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path}: {error.strerror}") from None
    return keys(re.sub(r"(?m)(^|[ \t])#.*", "", text), "\n")


def origins(text: str) -> list[str]:
    """Parse the origins that CORS allows."""
    found = [origin.strip().rstrip("/").lower() for origin in text.split(",") if origin.strip()]
    for origin in found:
        if not re.fullmatch(r"\*|localhost|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise argparse.ArgumentTypeError(f"must be like https://host:port, or localhost, or *, not {origin!r}")
    return found


class NameModel(argparse.Action):
    """Stores the model, and whether its flag says that it is a repository rather than a mistyped path."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, name: str | None = None) -> None:
        args.model = value
        args.is_repo = name in ("-hf", "--hf-repo")


def make_parser() -> Parser:
    """Return the parser of all flags. A flag that the runner needs has the name of its field in RunnerOptions."""
    parser = Parser(
        prog="strata-server",
        usage="%(prog)s -m MODEL [flags]",
        description="Serve a model over OpenAI's and Anthropic's HTTP APIs.",
        epilog="llama-server's other flags and its LLAMA_ARG_* variables are translated, ignored or refused.",
        allow_abbrev=False,
    )
    add_version_flag(parser)
    _add_model_flags(parser)
    _add_access_flags(parser)
    _add_chat_flags(parser)
    _add_sampling_flags(parser)
    _add_capacity_flags(parser)
    add_rope_flags(parser)
    _add_fault_flags(parser)
    _add_draft_flags(parser)
    _add_expert_flags(parser)
    add_translated_flags(parser)
    return parser


def _add_model_flags(parser: Parser) -> None:
    add = parser.add_argument
    model_help = "a GGUF file, a folder[:quant], or owner/repo[:quant] on Hugging Face"
    add("-m", "--model", "-hf", "--hf-repo", action=NameModel, required=True, help=model_help)
    parser.set_defaults(is_repo=False)
    add("--offline", action="store_true", help="use only what is already downloaded")
    add("-hft", "--hf-token", metavar="TOKEN", help="for a private or gated repository (HF_TOKEN, or hf auth login's)")
    add("-a", "--alias", help="the model's name in replies (the file's name)")
    add("-mm", "--mmproj", dest="projector", metavar="FILE", help="the encoder for images (the model's, if found)")
    add("--no-mmproj", "--no-mmproj-auto", dest="images", action="store_false", help="read only text")
    for bound, word in ("min", "fewest"), ("max", "most"):
        bound_help = f"{word} tokens that an image is scaled to (the encoder's)"
        add(f"--image-{bound}-tokens", type=or_default(IMAGE_TOKENS, None), metavar="N", help=bound_help)
    add("--log-file", metavar="FILE", help="a file that the log is appended to as well (none)")
    add("--host", default="127.0.0.1", help="address to listen on (%(default)s)")
    add("--port", type=number(int, 0, 65535), default=8080, help="0 picks a free one (%(default)s)")
    add(
        "--sse-ping-interval",
        type=number(float, -1, 3600),
        default=10,
        metavar="SECONDS",
        help="of silence before a stream gets a keep-alive; -1 is never (%(default)s)",
    )


def _add_access_flags(parser: Parser) -> None:
    add = parser.add_argument_group("access").add_argument
    add("--api-key", dest="keys", type=keys, action="extend", default=[], help="one, or several with commas (none)")
    add("--api-key-file", dest="keys", type=key_file, action="extend", metavar="FILE", help="one key on each line")
    add("--cors-origins", type=origins, default=[], metavar="ORIGINS", help="web pages that may call the server (none)")
    add("--ui", "--webui", action=SWITCH, default=True, help="the chat page at /")
    add("--slots", dest="show_slots", action=SWITCH, default=True, help="the /slots route")


def _add_chat_flags(parser: Parser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add("--chat-template-file", type=Path, metavar="FILE", help="a Jinja template to use instead of the model's")
    add("--chat-template-kwargs", type=json_object, default={}, metavar="JSON", help="variables for the template")
    add("--prefill-assistant", action=SWITCH, default=True, help="whether a final assistant message is continued")
    add(
        "-rea",
        "--reasoning",
        type=on_off_auto,
        choices=("on", "off", "auto"),
        default="auto",
        help="whether the model reasons (auto)",
    )
    add("--reasoning-format", choices=REASONING_FORMATS, default="auto", help="where reasoning goes in a reply (auto)")
    add("--reasoning-effort", choices=("default", *EFFORTS), default="default", help="for templates that have levels")
    add("--reasoning-budget", type=or_default(SIZE, None), metavar="N", help="most tokens of reasoning (no limit)")
    add("--reasoning-budget-message", default="", metavar="TEXT", help="ends reasoning that is over its budget (none)")
    add("--reasoning-preserve", action=SWITCH, help="whether earlier turns keep their reasoning (if the template can)")


def _add_sampling_flags(parser: Parser) -> None:
    add = parser.add_argument_group("sampling, where a request does not say (the model's values)").add_argument
    for field in SAMPLING:
        names = ["--" + field.replace("_", "-")]
        if field == "temperature":
            names.insert(0, "--temp")
        add(*names, dest=field, type=as_in_a_request(field), metavar="N")
    add("-s", "--seed", type=or_default(number(int, 0, 2**32 - 1), None), metavar="N", help="-1 is a random one (-1)")


def _add_capacity_flags(parser: Parser) -> None:
    add = parser.add_argument_group("capacity").add_argument
    device_help = "auto, cpu, cuda or cuda:N; a list like cuda:0,cuda:1, or all, splits the layers (%(default)s)"
    add("-dev", "--device", type=devices, default=RUNNER_DEFAULTS.device, help=device_help)
    context_help = "most tokens in the KV pool; 0 is the trained size (that, from 32768 to 262144, as far as fits)"
    add("-c", "--ctx-size", dest="context", type=SIZE, help=context_help)
    add(
        "-fitc", "--fit-ctx", dest="min_context", type=SIZE, default=0, metavar="N", help="fewest tokens without -c (0)"
    )
    add(
        "-np",
        "--parallel",
        dest="slots",
        type=or_default(COUNT, None),
        help=f"requests that run at once ({DEFAULT_SLOTS}, or fewer if their state would take much of the VRAM)",
    )
    add(
        "-n",
        "--predict",
        "--n-predict",
        dest="n_predict",
        type=number(int, -2),
        default=-1,
        metavar="N",
        help="most tokens in a reply; -1 is no limit (-1)",
    )
    add("-t", "--threads", type=or_default(COUNT, None), help="CPU threads (about one for each physical core)")
    add(
        "-cram",
        "--cache-ram",
        type=or_default(SIZE, RUNNER_DEFAULTS.cache_ram),
        default=RUNNER_DEFAULTS.cache_ram,
        metavar="MIB",
        help="RAM for the prefix cache: state checkpoints, and KV pages evicted from a GPU (%(default)s)",
    )
    for part, name in ("k", "keys"), ("v", "values"):
        add(
            f"-ct{part}",
            f"--cache-type-{part}",
            choices=CACHE_TYPES,
            default="f16",
            metavar="TYPE",
            help=f"of cached {name}: f16, or q8_0 if both flags say so (%(default)s)",
        )
    add("--slot-save-path", metavar="FOLDER", help="for the prefix cache on disk, and for saved slots (none)")
    add(
        "--cache-disk",
        type=SIZE,
        default=RUNNER_DEFAULTS.cache_disk,
        metavar="MIB",
        help="size of the prefix cache on disk (%(default)s)",
    )
    add("--cache-prompt", action=SWITCH, default=True, help="prefix caching, where a request does not say")
    margin_help = "VRAM to leave free without --vram (1024 on a card with a display, or else 0)"
    add("-fitt", "--fit-target", dest="vram_margins", type=margins, default=(), metavar="MIB", help=margin_help)
    add("--vram", type=gibibytes, metavar="GIB", help="for each device, or a list like 24,12 (most of what is free)")
    add("--ram", type=number(float, 0.5, 2**20), metavar="GIB", help="for the whole server (what is free)")
    resident_help = "with indexed attention, keep KV in RAM and this many tokens of it in VRAM; 0 is off (planned)"
    add("--kv-resident", type=SIZE, metavar="N", help=resident_help)
    add(
        "--sleep-idle-seconds",
        type=or_default(number(float, 0.1, 2**30), None),
        metavar="SECONDS",
        help="without a request before the model is unloaded, until the next one; -1 is never (-1)",
    )
    add("--plan", dest="plan_only", action="store_true", help="print how memory would be divided, and exit")


def _add_fault_flags(parser: Parser) -> None:
    add = parser.add_argument_group("faults and stopping").add_argument
    add(
        "--step-timeout",
        type=TIMEOUT,
        metavar="SECONDS",
        help="without progress before the model is restarted; 0 is never (60 on a GPU, 300 on the CPU)",
    )
    add(
        "--drain-timeout",
        type=TIMEOUT,
        default=20,
        metavar="SECONDS",
        help="that open requests get to finish after SIGTERM (%(default)s)",
    )
    add("--log-prompts", action="store_true", help="log each rendered prompt and raw reply, to debug a client")


def _add_draft_flags(parser: Parser) -> None:
    add = parser.add_argument_group("speculative decoding").add_argument
    add("--mtp", type=depth, metavar="N", help=f"draft tokens for each step: 0 to {MAX_DRAFTS}, or auto (auto)")
    add(
        "-md",
        "--model-draft",
        "--spec-draft-model",
        dest="draft_model",
        metavar="FILE",
        help="a GGUF file with the model's MTP block (the model's, if found)",
    )
    add("--lookup", action="store_true", help="draft by prompt lookup alone, even if there is an MTP block")


def _add_expert_flags(parser: Parser) -> None:
    add = parser.add_argument_group("experts that do not all fit the GPU").add_argument
    add("--expert-share", type=SHARE, metavar="SHARE", help="of the experts that are kept in VRAM (as many as fit)")
    add("--hybrid-rows", type=SIZE, metavar="N", help="most tokens in a step in which the CPU takes part (measured)")
    add("--pcie-frac", type=SHARE, metavar="SHARE", help="of the missing experts that is uploaded (measured)")
    add("--prefetch", type=number(int, 0, 64), metavar="N", help="experts of the next layer to prefetch (measured)")
    layerwise_help = "most prompt tokens that one upload of the experts serves; 0 is off (%(default)s)"
    add("--layerwise-rows", type=SIZE, default=RUNNER_DEFAULTS.layerwise_rows, metavar="N", help=layerwise_help)
    add("--deterministic", action="store_true", help="never move an expert, since CPU and GPU round differently")
    add("--expert-profile", metavar="FILE", help="routing counts to start from, or none (the model's, in the cache)")
    add("--expert-profile-save", metavar="FILE", help="where to keep routing counts, or none (likewise)")


def kv_bits(key_type: str, value_type: str) -> int:
    """Return the bits of the KV cache. Keys and values have one type, which is never coarser than either flag asks."""
    bits = max(CACHE_TYPES[key_type], CACHE_TYPES[value_type])
    if bits == 16 and CACHE_TYPES[key_type] != CACHE_TYPES[value_type]:
        log.warning("The KV cache stays f16: for 8 bits, give both -ctk q8_0 and -ctv q8_0.")
    elif bits == 8 and {key_type, value_type} != {"q8_0"}:
        log.warning("The KV cache is q8_0, the smallest type here.")
    return bits


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Parse the command line together with llama-server's environment variables, or exit with every complaint."""
    parser = make_parser()
    command_line = CommandLine(parser, sys.argv[1:] if argv is None else argv, os.environ)
    args = command_line.args
    if problems := command_line.problems + translate(args) + _check_values(args):
        parser.error(*problems)
    if args.log_file:
        try:
            log_to_file(args.log_file)
        except OSError as error:
            parser.error(f"argument --log-file: {args.log_file}: {error.strerror}")

    if ignored := command_line.ignored + (["-ngl"] if args.gpu_layers else []):
        log.warning("Not needed here, and ignored: %s", " ".join(ignored))
    args.kv_bits = kv_bits(args.cache_type_k, args.cache_type_v)
    # llama-server writes to this folder only when a request asks it to.
    if args.slot_save_path and args.cache_disk:
        notice = "conversations will be written to %s without being asked for, up to the %d MiB of --cache-disk"
        log.info(notice, args.slot_save_path, args.cache_disk)
    return args


def _check_values(args: argparse.Namespace) -> list[str]:
    """Return the complaints that no flag's type can make."""
    problems = []
    # A missing file is reported before a long download, not after it.
    files = {"--chat-template-file": args.chat_template_file, "--mmproj": args.projector if args.images else None}
    for flag, file in files.items():
        if file and not Path(file).is_file():
            problems.append(f"argument {flag}: {file} is not a file")
    if args.image_min_tokens and args.image_max_tokens and args.image_min_tokens > args.image_max_tokens:
        problems.append("--image-min-tokens must not be more than --image-max-tokens")
    return problems


def runner_options(
    args: argparse.Namespace, path: Path, projector: Path | None = None, mtp: Path | None = None
) -> RunnerOptions:
    """Return the runner's options for the model at `path`. `mtp` is the MTP file that was found for it, if any."""
    values = {name: getattr(args, name) for name in RunnerOptions.__struct_fields__}
    twin = path.with_name(f"mtp-{path.name}")  # This is how the converter names it.
    mtp_file = twin if twin.is_file() else mtp
    if mtp_file and not args.draft_model:
        values["draft_model"] = str(mtp_file)
    return replace(RunnerOptions(**values), model=str(path), projector=str(projector) if projector else None)


def chat_defaults(args: argparse.Namespace) -> ChatDefaults:
    return ChatDefaults(
        template_kwargs=args.chat_template_kwargs,
        reasoning=args.reasoning,
        reasoning_format=args.reasoning_format,
        reasoning_effort=None if args.reasoning_effort == "default" else args.reasoning_effort,
        reasoning_budget=args.reasoning_budget,
        reasoning_budget_message=args.reasoning_budget_message,
        preserve_reasoning=args.reasoning_preserve,
        prefill_assistant=args.prefill_assistant,
    )


def sampling_defaults(args: argparse.Namespace, model: ModelDefaults) -> Sampling:
    """Return the model's sampling settings, overridden by those that flags give, and log them."""
    given = {name: getattr(args, name) for name in SAMPLING if getattr(args, name) is not None}
    sampling = replace(model.sampling, **given)
    values = ", ".join(f"{name} {getattr(sampling, name):g}" for name in SAMPLING)
    flags = f", with flags for {', '.join(given)}" if given else ""
    log.info("sampling: %s (%s%s)", values, model.source, flags)
    return sampling
