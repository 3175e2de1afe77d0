"""Long prompts and many streams, through HTTP. Other flags go to strata-server.

    python bench/synth.py qwen36 qwen36.gguf && python bench/latency.py qwen36.gguf
    python bench/latency.py small.gguf --long 900 --running 2 --running-reply 900 --streams 8 --reply 32 --huge 1000

Reports the longest gap that running streams see while a long prompt or an image is read, the total rate of many
streams, and the time and uploads of a huge prompt. -np and -c are set to fit, unless they are given. The server's log
is printed if a part fails.
"""

import argparse
import asyncio
import base64
import io
import json
import statistics
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import uvloop
from PIL import Image
from serving import make_parser, metrics, serve

from strata.errors import StrataError
from strata.loadtest import Server, Workload
from strata.loadtest.client import Client, connect
from strata.loadtest.loops import Load, Run
from strata.loadtest.report import Trace, summarise
from strata.loadtest.workloads import Ask

PROMPT = 64
IMAGE_TOKENS = 4096  # No image has more.
LOG_LINES = 60
RUNNING_REPLY = 4096
SETTLED_CHUNKS = 32  # Each stream has had so many when the long prompt is sent.


class Gaps(NamedTuple):
    """What running streams saw while another request was read."""

    speed_share: float  # This is their speed then, as a share of that before.
    longest_ms: float
    median_ms: float
    prompt_seconds: float  # The other request took so long to its first token.

    def __str__(self) -> str:
        return (
            f"{self.speed_share:.0%} of their speed; longest gap {self.longest_ms:.0f} ms, "
            f"median {self.median_ms:.1f} ms; the prompt took {self.prompt_seconds:.2f} s"
        )


def check(traces: list[Trace]) -> None:
    for trace in traces:
        if trace.error:
            raise StrataError(f"a request failed: {trace.error}")


async def play(client: Client, streams: int, prompt: int, reply: int) -> list[Trace]:
    traces = await Run(client, Workload(prompt, reply), Load(streams, requests=streams)).play()
    check(traces)
    return traces


def long_prompt(client: Client, tokens: int) -> Ask:
    return next(client.traffic(Workload(tokens, 1)).conversation())


def image(width_and_height: tuple[int, int]) -> Ask:
    file = io.BytesIO()
    Image.effect_noise(width_and_height, 32).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    body = {"messages": [message], "max_tokens": 1, "stream": True, "stream_options": {"include_usage": True}}
    return Ask("chat/completions", json.dumps(body).encode())


async def gaps_beside(client: Client, ask: Ask, streams: int, max_reply: int = RUNNING_REPLY) -> Gaps:
    """Send a request while so many streams are running."""
    run = Run(client, Workload(PROMPT, max_reply), Load(streams, requests=streams))

    async def until_all(condition: Callable[[Trace], bool]) -> None:
        while not (run.traces and all(map(condition, run.traces))):
            check(run.traces)
            if any(trace.ended and not condition(trace) for trace in run.traces):
                raise StrataError("a stream ended too soon: raise -c, or the --running-reply of latency.py")
            await asyncio.sleep(0.005)

    running = asyncio.create_task(run.play())
    try:
        await until_all(lambda trace: len(trace.chunks) >= SETTLED_CHUNKS)
        long = Trace(perf_counter())
        await client.send(ask, long)
        check([long])
        await until_all(lambda trace: trace.chunks[-1] > long.chunks[0])
    finally:
        running.cancel()
        await asyncio.wait([running])
    pairs = [pair for trace in run.traces for pair in pairwise(trace.chunks)]
    before = [1000 * (b - a) for a, b in pairs if b <= long.sent]
    during = [1000 * (b - a) for a, b in pairs if b > long.sent and a <= long.chunks[0]]
    return Gaps(
        speed_share=statistics.mean(before) / statistics.mean(during),
        longest_ms=max(during),
        median_ms=statistics.median(during),
        prompt_seconds=long.chunks[0] - long.sent,
    )


async def beside_prompt(client: Client, args: argparse.Namespace) -> Gaps:
    return await gaps_beside(client, long_prompt(client, args.long), args.running, args.running_reply)


async def beside_image(client: Client, args: argparse.Namespace) -> Gaps:
    return await gaps_beside(client, image(args.image), args.running, args.running_reply)


async def rate(client: Client, args: argparse.Namespace) -> str:
    level = summarise(args.streams, await play(client, args.streams, PROMPT, args.reply))
    return (
        f"{level.output_per_second:.0f} tokens/s in all, {level.decode_per_second or 0:.0f} from the first token on; "
        f"longest gap {level.longest_gap_ms or 0:.0f} ms"
    )


async def huge(client: Client, args: argparse.Namespace) -> str:
    def uploaded() -> float:
        return metrics(client.base_url.removesuffix("/v1")).get("strata_expert_uploaded_bytes_total", 0)

    before = uploaded()
    level = summarise(1, await play(client, 1, args.huge, 1))
    gigabytes = (uploaded() - before) / 1e9
    return f"{level.seconds:.2f} s, {level.prompt_per_second:.0f} tokens/s, {gigabytes:.1f} GB of experts uploaded"


async def measure(url: str, args: argparse.Namespace) -> bool:
    """Return whether all went well. A part that fails does not stop the next."""
    parts = [
        (args.long, f"{args.running} streams beside a prompt of {args.long}", beside_prompt),
        (args.image, f"{args.running} streams beside an image", beside_image),
        (args.streams, f"{args.streams} streams of {args.reply}", rate),
        (args.huge, f"a prompt of {args.huge}", huge),
    ]
    deadline = asyncio.get_running_loop().time() + args.deadline
    well = True
    async with connect(Server(url)) as client:
        for size, name, part in parts:
            try:
                async with asyncio.timeout_at(deadline):
                    result = await part(client, args) if size else "skipped"
            except (StrataError, TimeoutError) as error:
                result = str(error) or "past --deadline"
                well = False
            print(f"{name}: {result}", flush=True)
    return well


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--long", type=int, default=32768, help="tokens in the prompt that is read beside running streams; 0 skips it")
    add("--image", type=int, nargs=2, metavar=("W", "H"), help="likewise an image, for nemotron: see images.py")
    add("--running", type=int, default=8, help="those streams")
    add("--running-reply", type=int, default=RUNNING_REPLY, help="their limit; they end once the prompt is read")
    add("--streams", type=int, default=64, help="for the total rate; 0 skips it")
    add("--reply", type=int, default=512, help="tokens for each of them")
    add("--huge", type=int, default=131072, help="tokens in the prompt that is read alone; 0 skips it")
    add("--deadline", type=float, default=90, help="seconds for all parts, after the server is ready")
    args, flags = parser.parse_known_args()

    beside = max(args.long, IMAGE_TOKENS) + args.running * (PROMPT + args.running_reply)
    pool = max(beside, args.streams * (2 * PROMPT + args.reply), args.huge) + 1024
    sizes = "-np", max(args.streams, args.running + 1), "-c", pool
    well = False
    with tempfile.TemporaryFile("w+") as log, tempfile.NamedTemporaryFile(suffix=".gguf") as projector:
        if args.image:
            from images import write_projector

            write_projector(Path(projector.name))
            flags += "--mmproj", projector.name
        try:
            with serve(args.model, *sizes, *flags, log=log) as (url, _, seconds):
                print(f"{args.model.name}: ready in {seconds:.1f} s", flush=True)
                well = uvloop.run(measure(url, args))
        finally:
            if not well:
                log.seek(0)
                print("".join([line for line in log if " /v1/completions: " not in line][-LOG_LINES:]))
    raise SystemExit(int(not well))


if __name__ == "__main__":
    main()
