"""`tb.Generator` through Triton, against `generate()`, continuous batching and CTranslate2."""

import contextlib
import functools
import io
import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import ctranslate2
import numpy as np
import soundfile
import torch
import transformers

from tritonbatch._generation.attention import Step
from tritonbatch.client import Client
from tritonbatch.testing import LocalModel

from .peers import generators as peers
from .rounds import Figure, interleave, progress, ratio, sized
from .serving import add_model, edit_model, memory, sentence, serve, workspace

CHAT, T5, WHISPER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "openai/whisper-tiny",
)
TEMPLATE = "../configs/chat"
SPEECH = Path(__file__).parents[1] / "tests" / "data" / "speech.flac"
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


def chat(url: str, home: Path) -> Iterator[Figure]:
    def load() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32")

    net, tokenizer = load(), transformers.AutoTokenizer.from_pretrained(CHAT)
    engine = peers.converted(ctranslate2.Generator, CHAT, home)
    with Client(url, "chat") as client, peers.continuous_batching(load(), 32) as continuous:
        ours = {"ours": functools.partial(ask_texts, client)}
        others = {
            "CTranslate2": on_texts(tokenizer, peers.ctranslate, engine, tokenizer),
            "continuous batching": on_texts(tokenizer, continuous),
            "a fixed batch": on_texts(tokenizer, peers.fixed_batch, net),
            "the loop": on_texts(tokenizer, peers.loop, net),
        }
        targets = {"CTranslate2": 1.1, "continuous batching": 1.5}
        yield from race(f"SmolLM2-135M, {CALLERS} callers", ours | others, draw, targets)
        static = on_texts(tokenizer, peers.ctranslate, engine, tokenizer, shared=400)
        yield from race(
            "the same after 400 shared tokens",
            ours | {"CTranslate2": static},
            functools.partial(draw, opening=f"{sentence(400, 0)} "),
            {"CTranslate2": 1.5},
        )


def translation(url: str, home: Path) -> Iterator[Figure]:
    net = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    engine = peers.converted(ctranslate2.Translator, T5, home)
    with Client(url, "t5") as client:
        contenders = {
            "ours": functools.partial(ask_texts, client),
            "CTranslate2": on_texts(tokenizer, peers.ctranslate, engine, tokenizer),
            "a fixed batch": on_texts(tokenizer, peers.fixed_batch, net),
            "the loop": on_texts(tokenizer, peers.loop, net),
        }
        work = functools.partial(draw, opening="translate English to German: ")
        targets = {"CTranslate2": 1, "the loop": 2}
        yield from race(f"t5-small, {CALLERS} callers", contenders, work, targets)


def speech(url: str, home: Path) -> Iterator[Figure]:
    net = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    engine = peers.converted(ctranslate2.models.Whisper, WHISPER, home)
    sound, rate = soundfile.read(SPEECH, dtype="float32")
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def recordings(_: int) -> list[bytes]:
        files = [io.BytesIO() for _ in range(6)]
        for seconds, file in enumerate(files):  # The speech comes again after a pause.
            pause = np.zeros(seconds * rate, np.float32)
            soundfile.write(file, np.concatenate([sound, pause, sound]), rate, format="FLAC")
        return [file.getvalue() for file in files]

    def features(files: list[bytes]) -> Any:
        sounds = [soundfile.read(io.BytesIO(each), dtype="float32")[0] for each in files]
        return processor(sounds, sampling_rate=rate, return_tensors="pt").input_features

    def texts(tokens: Any) -> list[str]:
        return [each.strip() for each in processor.batch_decode(tokens, skip_special_tokens=True)]

    def fixed_batch(files: list[bytes]) -> list[str]:
        return texts(net.generate(features(files), language="en", task="transcribe"))

    def ctranslate(files: list[bytes]) -> list[str]:
        heard = ctranslate2.StorageView.from_array(features(files).contiguous().numpy())
        found = engine.generate(heard, [start] * len(files), beam_size=1)
        return texts([each.sequences_ids[0] for each in found])

    def ours(files: list[bytes]) -> list[str]:
        return ask_all(client.infer, [{"audio": each, "language": "en"} for each in files], "text")

    with Client(url, "transcribe") as client:
        contenders = {
            "ours": ours,
            "CTranslate2": ctranslate,
            "a fixed batch": fixed_batch,
            "the loop": lambda files: [fixed_batch([each])[0] for each in files],
        }
        targets = {"CTranslate2": 1, "the loop": 2}
        yield from race("whisper-tiny, six recordings", contenders, recordings, targets)


def library_share(home: Path) -> Figure:
    """In this process: all of a streamed step but the network's call, plus the cache's writes."""
    starts: list[float] = []
    in_network: list[float] = []

    def call(**arguments: Any) -> Any:
        starts.append(time.perf_counter())
        in_network.append(0.0)
        result = stepped(**arguments)
        in_network[-1] += time.perf_counter() - starts[-1]
        is_full.append(len(arguments["input_ids"]) == 8)
        return result

    def write(step: Step, *given: Any, **more: Any) -> Any:
        started = time.perf_counter()
        result = update(step, *given, **more)
        in_network[-1] -= time.perf_counter() - started
        return result

    with LocalModel(home / "models" / "chat") as model:
        network, update, is_full = model.model._runner._plan.network, Step.update, []
        stepped, network._copy = network._copy, call
        work = [(f"{sentence(480, 0)} {sentence(5, row)}", 30) for row in range(8)]
        with mock.patch.object(Step, "update", write):
            model.execute([each | {"stream": [True]} for each in requests_for(work)])
    shares = (100 - 100 * np.array(in_network[:-1]) / np.diff(starts))[is_full[:-1]]
    return Figure(
        "the library's share of a step of 8 rows at 500 tokens", list(shares), 10, True, unit="%"
    )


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


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run() -> Iterator[Figure]:
    transformers.logging.set_verbosity_error()
    with workspace() as home, one_thread():
        add_model(home, "chat", TEMPLATE)
        add_model(home, "transcribe", "transcribe")
        add_model(home, "t5", TEMPLATE)
        edit_model(home, "t5", "1/model.py", CHAT, T5)
        edit_model(home, "t5", "1/model.py", "ForCausalLM", "ForSeq2SeqLM")
        with serve(home, supply_strategy=True) as server:
            for section in (translation, speech, chat):
                yield from section(server.url("grpc"), home)
        yield library_share(home)
    with workspace() as home:
        yield overload(home)
