"""`tb.Generator` through Triton: an encoder-decoder, a shared prefix, and what a step spends."""

import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import ctranslate2
import numpy as np
import torch
import transformers

from tritonbatch._generation.native_step import NativeStep
from tritonbatch._networks.native.programs import Program
from tritonbatch.client import Client
from tritonbatch.testing import LocalModel

from .peers import generators as peers
from .rounds import Figure, interleave, progress, ratio, sized
from .serving import add_model, add_pretrained, memory, sentence, serve, workspace

CHAT, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
TEMPLATE = "../configs/chat"
CALLERS, ROUNDS = 16, 3
Work = list[tuple[str, int]]


def draw(seed: int, opening: str = "") -> Work:
    """Prompts, each with its number of new tokens."""
    random, size = np.random.default_rng(seed), sized(CALLERS, 3)
    words = random.lognormal(3.2, 0.6, size).astype(int).clip(4, 128)
    counts = random.lognormal(3.2, 0.7, size).astype(int).clip(2, 96).tolist()
    prompts = [opening + sentence(n, seed * size + row) for row, n in enumerate(words)]
    return list(zip(prompts, counts, strict=True))


def ask_all(ask: Callable[[Any], Any], requests: list[dict[str, Any]], output: str) -> list[str]:
    with ThreadPoolExecutor(len(requests)) as pool:
        return [each[output].item().decode() for each in pool.map(ask, requests)]


def requests_for(work: Work) -> list[dict[str, Any]]:
    settings = {"ignore_eos": True, "cache_salt": "one tenant"}
    return [
        {
            "text_input": [prompt],
            "sampling_parameters": [json.dumps({"max_tokens": count} | settings)],
            "exclude_input_in_output": [True],
        }
        for prompt, count in work
    ]


def ask_texts(client: Client, work: Work) -> list[str]:
    return ask_all(lambda each: list(client.stream(each)).pop(), requests_for(work), "text_output")


def race(
    title: str,
    contenders: Mapping[str, Callable[[Any], list[str]]],
    draw_work: Callable[[int], list[Any]],
    targets: Mapping[str, float],
) -> Iterator[Figure]:
    """Each round has new work, the same for all. The first is a warm-up, which compares texts."""
    progress(f"   ({', '.join(contenders)})")
    texts = {name: each(draw_work(0)[:4]) for name, each in contenders.items()}
    if any(each != texts["ours"] for each in texts.values()):
        raise RuntimeError(f"the contenders gave different texts: {texts}")
    works = {name: map(draw_work, range(1, ROUNDS + 1)) for name in contenders}

    def rate(name: str) -> float:
        work, started = next(works[name]), time.perf_counter()
        return len(contenders[name](work)) / (time.perf_counter() - started)

    found = interleave({name: functools.partial(rate, name) for name in contenders}, ROUNDS)
    for name in list(contenders)[1:]:
        yield ratio(f"{title}, against {name}", found["ours"], found[name], targets.get(name))


def on_texts(tokenizer: Any, generate: Callable[..., Any], *first: Any, **options: Any) -> Any:
    def run(work: Work) -> list[str]:
        tokens = generate(*first, [(tokenizer.encode(p), count) for p, count in work], **options)
        return [tokenizer.decode(each, skip_special_tokens=True) for each in tokens]

    return run


def shared_prefix(url: str, home: Path) -> Iterator[Figure]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    engine = peers.converted(ctranslate2.Generator, CHAT, home)
    with Client(url, "chat") as client:
        static = on_texts(tokenizer, peers.ctranslate, engine, tokenizer, shared=400)
        yield from race(
            f"SmolLM2-135M, {CALLERS} callers with one salt, after 400 shared tokens",
            {"ours": functools.partial(ask_texts, client), "CTranslate2": static},
            functools.partial(draw, opening=f"{sentence(400, 0)} "),
            {"CTranslate2": 1.5},
        )
        yield time_to_first_token(client)


def time_to_first_token(client: Client) -> Figure:
    """A difference would tell one client what another has sent."""

    def seconds(seed: int) -> float:
        request = {
            "text_input": [sentence(100, seed)],
            "sampling_parameters": ['{"max_tokens": 1}'],
        }
        started = time.perf_counter()
        list(client.stream(request))
        return time.perf_counter() - started

    pairs = [(seconds(seed), seconds(seed)) for seed in range(1000, 1000 + sized(12, 2))]
    work = (
        "the time to the first token for a prompt that another client has sent, against a new one"
    )
    return Figure(work, [again / first for first, again in pairs], 0.97)


def translation(url: str, home: Path) -> Iterator[Figure]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    engine = peers.converted(ctranslate2.Translator, T5, home)
    with Client(url, "t5") as client:
        contenders = {
            "ours": functools.partial(ask_texts, client),
            "CTranslate2": on_texts(tokenizer, peers.ctranslate, engine, tokenizer),
        }
        work = functools.partial(draw, opening="translate English to German: ")
        yield from race(f"t5-small, {CALLERS} callers", contenders, work, {"CTranslate2": 1})


def serial_shares(home: Path) -> Iterator[Figure]:
    """In this process, on two threads: the time of a streamed step outside the native programs."""

    def step(self: NativeStep, cache: Any, runs: Any, wanted: Any) -> Any:
        steps.append([time.perf_counter(), sum(len(each.tokens) for each in runs), 0.0])
        return take_step(self, cache, runs, wanted)

    def run(*arguments: Any) -> Any:
        started = time.perf_counter()
        result = run_program(*arguments)
        steps[-1][2] += time.perf_counter() - started
        return result

    take_step, run_program = NativeStep.__call__, Program.run
    with LocalModel(home / "chat") as model:
        for rows in (1, CALLERS):
            steps: list[list[float]] = []
            work = requests_for([(sentence(32, row), 40) for row in range(rows)])
            with (
                mock.patch.object(NativeStep, "__call__", step),
                mock.patch.object(Program, "run", run),
            ):
                model.execute([each | {"stream": [True]} for each in work])
            starts, tokens, native = np.array(steps).T
            shares = (100 - 100 * native[:-1] / np.diff(starts))[tokens[:-1] == rows]
            yield Figure(f"the serial share of a step of {rows} rows", list(shares), unit="%")


def overload(home: Path) -> Figure:
    """Four of these rows fit in the budget."""
    budget = 4 * 64 * 46080
    add_model(home, "small", TEMPLATE, max_state_bytes=budget)
    with serve(home) as server, Client(server.url("grpc"), "small") as client:
        ask_texts(client, [(sentence(60, 0), 4)])
        before = memory(server).of_models
        ask_texts(client, [(sentence(60, row), 4) for row in range(1, 41)])
        after = memory(server).of_models
    detail = f"{after >> 20} against {before >> 20} MiB, with a budget of {budget >> 20}"
    work = "memory after ten times the load that fits, against one row and the budget"
    return Figure(work, [after / (before + budget)], 1.05, True, detail)


def run() -> Iterator[Figure]:
    transformers.logging.set_verbosity_error()
    with workspace() as home:
        add_pretrained(home, "chat", CHAT)
        add_pretrained(home, "t5", T5)
        with serve(home, supply_strategy=True) as server:
            for section in (translation, shared_prefix):
                yield from section(server.url("grpc"), home)
        torch.set_num_threads(2)
        yield from serial_shares(home / "models")
    with workspace() as home:
        yield overload(home)
