"""SmolLM2 as `new --from` writes it, through Triton, against llama.cpp and OpenVINO GenAI.

We and llama.cpp stream over HTTP. OpenVINO has no server, and gets all requests at once.
"""

import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
import urllib3
from huggingface_hub import snapshot_download

from . import engines
from .generator import CALLERS, CHAT, Work, draw
from .rounds import Figure, interleave, progress, ratio, sized
from .serving import add_pretrained, sentence, serve, workspace

WORK: dict[str, Callable[[int], Work]] = {
    "one caller": lambda seed: [(sentence(32, seed), sized(64, 4))],
    "16 short": draw,
    "8 long": lambda seed: [(sentence(sized(500, 40), 8 * seed + n), 32) for n in range(8)],
}
DEFAULT_TARGETS, INT8_TARGETS = (1.1, 2.0, 1.4), (1.2, 1.1, 1.0)
ROUNDS = {"one caller": 6, "16 short": 3, "8 long": 2}
Contender = Callable[[Work], tuple[float, list[str]]]
_http = urllib3.PoolManager(maxsize=CALLERS, headers={"Connection": "close"})


def streaming(url: str, body: Callable[[str, int], Any], key: str) -> Contender:
    def ask(request: tuple[str, int]) -> str:
        lines = _http.request("POST", url, json=body(*request), preload_content=False)
        return "".join(json.loads(each[5:])[key] for each in lines if each.startswith(b"data:"))

    def run(work: Work) -> tuple[float, list[str]]:
        with ThreadPoolExecutor(len(work)) as pool:
            started = time.perf_counter()
            texts = list(pool.map(ask, work))
            return time.perf_counter() - started, texts

    return run


def ours(url: str, name: str) -> Contender:
    def body(prompt: str, count: int) -> Any:
        settings = {"max_tokens": count, "min_tokens": count, "temperature": 0}
        return {"text_input": prompt, "stream": True, "parameters": settings}

    return streaming(f"{url}/v2/models/{name}/generate_stream", body, "text_output")


def llama(url: str) -> Contender:
    def body(prompt: str, count: int) -> Any:
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "ignore_eos": True}
        return {"prompt": prompt, "n_predict": count, "stream": True, **greedy}

    return streaming(f"{url}/completion", body, "content")


def on_tokens(generate: Callable[[Any], tuple[float, Any]], tokenizer: Any) -> Contender:
    def run(work: Work) -> tuple[float, list[str]]:
        seconds, tokens = generate([(tokenizer.encode(prompt), count) for prompt, count in work])
        return seconds, tokenizer.batch_decode(tokens)

    return run


@contextlib.contextmanager
def contenders(
    folder: Path, name: str, threads: int, has_openvino: bool = True
) -> Iterator[dict[str, Contender]]:
    with workspace() as home, contextlib.ExitStack() as stack:
        os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
        add_pretrained(home, "exact", str(folder))
        add_pretrained(home, "int8", str(folder), "--dtype", "int8")
        url = stack.enter_context(serve(home, supply_strategy=True)).url("http")
        found = {"ours": ours(url, "exact"), "ours in INT8": ours(url, "int8")}
        for kind in ("f16", "q8_0"):
            server = engines.llama_server(engines.gguf(folder, name, kind), threads, CALLERS)
            found[f"llama.cpp {kind.upper()}"] = llama(stack.enter_context(server))
        if has_openvino:
            engine = engines.library("openvino_genai", engines.openvino_int8(folder, name), threads)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            found["OpenVINO INT8"] = on_tokens(stack.enter_context(engine), tokenizer)
        for each in found.values():
            each(draw(0)[:4])
        yield found


def race(
    title: str, all_of: Mapping[str, Contender], work: str, rounds: int, replies: dict[str, Any]
) -> Iterator[Figure]:
    """Each round has new work, the same for all. It adds the prompts and texts to `replies`."""
    progress(f"   ({title}, {work})")
    seeds = {name: iter(range(1, rounds + 1)) for name in all_of}

    def rate(name: str) -> float:
        requests = WORK[work](next(seeds[name]))
        time.sleep(0.3)  # The last contender's threads spin for a while.
        seconds, texts = all_of[name](requests)
        replies.setdefault(name, []).extend(zip(requests, texts, strict=True))
        return sum(count for _, count in requests) / seconds

    found = interleave({name: functools.partial(rate, name) for name in all_of}, rounds)
    number, title = list(WORK).index(work), f"{title}, {work}"
    exact = (found["ours"], found["llama.cpp F16"], DEFAULT_TARGETS[number], "tokens/s")
    yield ratio(f"{title}, against llama.cpp F16", *exact)
    for peer in found.keys() & {"llama.cpp Q8_0", "OpenVINO INT8"}:
        rounded = (found["ours in INT8"], found[peer], INT8_TARGETS[number], "tokens/s")
        yield ratio(f"{title}, in INT8 against {peer}", *rounded)


@torch.inference_mode()
def losses(folder: Path, replies: Mapping[str, Any]) -> Iterator[Figure]:
    """Reads each reply with the FP32 network, and counts the tokens that it would not have
    chosen."""
    net = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @functools.cache
    def differences(prompt: str, text: str) -> torch.Tensor:
        start, new = tokenizer.encode(prompt), tokenizer.encode(text)
        logits = net(torch.tensor([start + new])).logits[0, len(start) - 1 : -1]
        logits[:, tokenizer.eos_token_id] = -torch.inf
        return logits.argmax(1) != torch.tensor(new)

    for name, pairs in replies.items():
        wrong = torch.cat([differences(prompt, text) for (prompt, _), text in pairs])
        work, detail = f"{name}: tokens that FP32 would not have chosen", f"of {len(wrong)}"
        yield Figure(work, [100 * wrong.float().mean().item()], detail=detail, unit="%")


def checkpoint() -> Path:
    return Path(snapshot_download(CHAT, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def run() -> Iterator[Figure]:
    folder, short_replies = checkpoint(), {}
    for threads in map(int, os.environ.get("PERF_THREADS", "2 1").split()):
        with contenders(folder, "smollm2", threads) as all_of:
            for work, rounds in ROUNDS.items():
                replies = {} if short_replies or work != "16 short" else short_replies
                yield from race(f"SmolLM2, {threads} threads", all_of, work, rounds, replies)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    yield from losses(folder, short_replies)
