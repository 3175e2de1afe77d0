"""The real program meets faults, and is stopped."""

import asyncio
import json
import resource
import shutil
import socket
import stat
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import aiohttp
import psutil
import pytest

from strata.errors import RunnerError
from strata.http import connections
from strata.messages import RunnerOptions, Span, Step
from strata.server.process import RunnerProcess
from tests.http.scripted import Api, events, scripted_api, until
from tests.http.test_metrics import scrape
from tests.runner.test_nan import POISON, poisoned
from tests.server.test_server import LONG, PROMPT, started

FLAGS = "-t", "1", "--mtp", "0", "-cram", "16"


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen35")[1]


def runner_of(program):
    (child,) = psutil.Process(program.pid).children()
    return child


async def health_becomes(api, status):
    async with asyncio.timeout(120):
        while (await api.get("/health"))[0] != status:
            await asyncio.sleep(0.02)


async def read_on(response):
    return events((await response.content.read()).decode())


async def test_streams_outlive_a_killed_runner_a_hung_one_and_sigterm(model, session):
    # The bias leaves no near tie for a recomputed state to tip.
    body = {**LONG, "n": 2, "temperature": 0, "logit_bias": {"40": 100}, "stream": True}
    with started(model, *FLAGS, "-np", "1", "--step-timeout", "4") as program:
        program.log_until("ready")
        api = Api(program.url, session)
        for fault, cause in ("kill", "was killed by SIGKILL"), ("suspend", "no progress with a step in 4 s"):
            async with api.open("/v1/completions", **body) as response:
                first = events((await response.content.readuntil(b"\n\n")).decode())
                getattr(lost := runner_of(program), fault)()
                await health_becomes(api, 503)
                queued = asyncio.create_task(api.complete(max_tokens=2, ignore_eos=True))
                *chunks, done = first + await read_on(response)
            assert (done, (await queued)["usage"]["completion_tokens"]) == ("[DONE]", 2)
            texts = "".join(chunk["choices"][0]["text"] for chunk in chunks)
            assert texts == (await api.post("/detokenize", tokens=[40]))["content"] * 2 * 900
            assert program.log_until(cause) and not lost.is_running() and (await api.get("/health"))[0] == 200
        assert (await scrape(api))["strata_runner_restarts_total"] == 2

        async with api.open("/v1/completions", **body) as response:
            (runner := runner_of(program)).suspend()  # so that the request is still open
            program.terminate()
            await health_becomes(api, 503)
            assert "shutting down" in (await api.complete(503))["error"]["message"]
            runner.resume()
            assert (await read_on(response))[-1] == "[DONE]"
        assert (program.communicate(timeout=60)[1], program.returncode) == ("", 0)


async def test_a_runner_that_cannot_start_again_ends_the_server(model, session, tmp_path):
    with started(copy := shutil.copy(model, tmp_path / "gone.gguf"), *FLAGS) as program:
        program.log_until("ready")
        async with Api(program.url, session).open("/v1/completions", **LONG, stream=True) as response:
            copy.unlink()
            runner_of(program).kill()
            assert "error" in (await read_on(response))[-1]
        [line] = program.communicate(timeout=60)[1].splitlines()
    assert program.returncode == 1 and "gone.gguf" in line


async def test_a_model_that_was_replaced_is_not_served_with_the_old_tokenizer(model, tiny, session, tmp_path):
    with started(copy := shutil.copy(model, tmp_path / "model.gguf"), *FLAGS) as program:
        program.log_until("ready")
        async with Api(program.url, session).open("/v1/completions", **LONG, stream=True) as response:
            shutil.copy(tiny("llama")[1], tmp_path / "new.gguf").replace(copy)
            runner_of(program).kill()
            assert "error" in (await read_on(response))[-1]
        [line] = program.communicate(timeout=60)[1].splitlines()
    assert program.returncode == 1 and "model.gguf has changed" in line


@pytest.mark.parametrize(("soft", "hard", "clients"), [(1024, 4096, 1100), (300, 300, 350)])
async def test_more_clients_than_open_files_are_refused_and_a_runner_still_starts(model, soft, hard, clients):
    connections.raise_file_limit()
    limit_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
    body = {"prompt": PROMPT, "ignore_eos": True, "max_tokens": 1, "stream": True}
    with started(model, *FLAGS, preexec_fn=limit_files) as program:
        program.log_until("ready")
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            api = Api(program.url, session)
            runner_of(program).suspend()
            responses = [await api.open("/v1/completions", **body) for _ in range(clients)]
            assert {response.status for response in responses} == {200, 429}
            assert (await api.get("/health"))[0] == 200
            runner_of(program).kill()
            await asyncio.to_thread(program.log_until, "ready again")
            drain_log = asyncio.create_task(asyncio.to_thread(program.stdout.read))
            for response in responses:
                assert response.status == 429 or (await read_on(response))[-1] == "[DONE]"
        program.terminate()
        assert "Traceback" not in await drain_log


async def test_a_hung_runner_dies_with_a_killed_server(model):
    with started(model, *FLAGS) as program:
        program.log_until("ready")
        runner_of(program).suspend()
        program.kill()
        program.communicate(timeout=60)  # its pipes stay open as long as the runner lives


async def test_an_exception_in_a_step_is_passed_on_with_its_cause(model):
    runner = await RunnerProcess.spawn(RunnerOptions(str(model), "cpu", slots=1, threads=1, cache_ram=1))
    await runner.ready()
    runner.send(Step([], [], [Span(9, 0, 1, PROMPT[:1], True, [0])]))
    with pytest.raises(RunnerError, match="failed with IndexError"):
        await runner.result()
    await runner.close()
    assert runner.process.returncode == 1


async def test_a_result_says_how_long_the_runner_idled_before_its_step(model):
    runner = await RunnerProcess.spawn(RunnerOptions(str(model), "cpu", slots=1, threads=1, cache_ram=1))
    await runner.ready()
    for _ in range(2):
        await asyncio.sleep(0.1)
        runner.send(Step([], [], []))
        assert (await runner.result()).idle_seconds > 0.09
    await runner.close()


async def test_a_prompt_that_wants_no_reply_is_timed(model, session):
    with started(model, *FLAGS) as program:
        program.log_until("ready")
        api = Api(program.url, session)
        reply = await api.complete(prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
        figures = await scrape(api)
    assert reply["timings"]["prompt_ms"] > 0 and figures["tokens_predicted_seconds_total"] == 0
    assert figures["prompt_tokens_seconds"] == pytest.approx(len(PROMPT) / figures["prompt_seconds_total"])


async def test_the_cache_and_saved_slots_outlive_the_server(model, session, tmp_path):
    flags, cache = (*FLAGS, "--slot-save-path", str(tmp_path)), tmp_path / "strata-cache"
    automatic, saved, damaged = ([first, *PROMPT * 5] for first in (5, 6, 7))

    async def ask(prompt):
        reply = await api.complete(prompt=prompt, max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
        return reply["timings"]["cache_n"], reply["choices"][0]["logprobs"]["token_logprobs"]

    async def act(action, status=200, filename="kept.bin", slot=0):
        return await api.post(f"/slots/{slot}?action={action}", status, filename=filename)

    with started(model, *flags) as program:
        program.log_until("ready")
        api = Api(program.url, session)
        expected = [(await ask(prompt))[1] for prompt in (automatic, saved)]
        reply = await act("save")
        assert reply["n_saved"] >= 347 and reply["n_written"] == (tmp_path / "kept.bin").stat().st_size
        assert (await act("erase"))["n_erased"] == 354 and not list(cache.iterdir())
        expected.append((await ask(damaged))[1])
        await act("save", filename="other.bin")
        for file in cache.glob("*.state"):
            file.write_bytes(file.read_bytes()[:-2000] + b"\xff" * 2000)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*.*")} == {0o600}

    with started(model, *flags) as program:
        program.log_until("ready")
        api = Api(program.url, session)
        data = (tmp_path / "kept.bin").read_bytes()
        (tmp_path / "cut.bin").write_bytes(data[: len(data) // 2])
        for name in "cut.bin", "absent", "../kept.bin", "strata-cache", "":
            assert (await act("restore", 400, name))["error"]["param"] == "filename"
        await act("restore", 400, slot=8)
        await act("shred", 400)
        assert (await act("restore"))["n_restored"] == reply["n_saved"]
        replies = [await ask(prompt) for prompt in (automatic, saved, damaged)]
        assert program.log_until("damaged")
    assert [cached for cached, _ in replies] == [347, 347, 0]
    assert [logprobs for _, logprobs in replies] == [pytest.approx(each, abs=1e-3) for each in expected]


async def test_nan_logits_reach_their_client_as_an_error(tiny, session, tmp_path):
    with started(poisoned(tiny("qwen35moe", "q8_0")[1], tmp_path), "-t", "1", "-cram", "16") as program:
        program.log_until("ready")
        api = Api(program.url, session)
        assert "NaN" in (await api.complete(500, prompt=[*PROMPT, POISON]))["error"]["message"]
        async with api.open("/v1/completions", prompt=PROMPT, logit_bias={POISON: 100}, stream=True) as response:
            first, last = await read_on(response)
        assert first["choices"] and "NaN" in last["error"]["message"]
        reply = await api.complete(prompt=PROMPT, max_tokens=40, ignore_eos=True, logit_bias={POISON: -100})
        assert reply["usage"]["completion_tokens"] == 40 and (await scrape(api))["strata_runner_restarts_total"] == 0


def test_a_short_soak(model, tmp_path):
    soak = sys.executable, Path(__file__).parents[2] / "bench" / "soak.py", model, "--minutes", "0.2", "--drift", "0.01"
    slack = "--slack", "48"  # The first large requests take about 25 MB, and may come at any moment of so short a run.
    flags = "-t", "1", "-c", "4096", "-cram", "16", "--slot-save-path", tmp_path, "--cache-disk", "4"
    result = subprocess.run([*soak, *slack, *flags], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "2 restarts" in result.stdout, result.stdout + result.stderr


@contextmanager
def never_reading(url, **body):
    data = json.dumps(body | {"stream": True}).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
        yield client


async def test_a_client_that_stops_reading_keeps_no_slot(model, session):
    with started(model, *FLAGS, "-np", "8") as program:
        program.log_until("ready")
        api = Api(program.url, session)
        with never_reading(api.url, **LONG | {"n": 16, "logprobs": 20}):  # more than any socket's buffers take
            async with asyncio.timeout(120):
                while not (await scrape(api))["requests_deferred"]:
                    await asyncio.sleep(0.01)
                assert (await api.complete(max_tokens=2, ignore_eos=True))["usage"]["completion_tokens"] == 2
                while (metrics := await scrape(api))["requests_processing"]:
                    await asyncio.sleep(0.05)
            assert not metrics["strata_kv_pages_used"]


async def test_a_client_that_stops_reading_is_dropped_with_its_reply(monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)
    async with scripted_api() as api:
        api.service.ping_seconds = 0.02  # as in a real server, several pings fall between two checks
        api.engine.writes([97] * 4000)  # and then nothing more
        with never_reading(api.url, prompt="hi", n=16, logprobs=3, max_tokens=5000):
            await until(lambda: api.engine.generations)
            await until(lambda: api.engine.generations[0].finish == "cancelled" and not api.service._answers)


async def test_a_client_that_reads_slowly_is_not_dropped(monkeypatch):
    """It reads far less between two checks than the kernel must send before it takes more from the server."""
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)
    async with scripted_api() as api:
        api.engine.writes([97] * 4000)
        with never_reading(api.url, prompt="hi", n=32, logprobs=3, max_tokens=5000) as client:
            client.setblocking(False)
            for _ in range(200):
                assert await asyncio.get_running_loop().sock_recv(client, 1024)
                await asyncio.sleep(0.01)
            assert api.engine.generations[0].finish is None
