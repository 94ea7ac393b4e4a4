"""Other ways to generate. They run in the benchmark's own process, so they pay for no server.

Each text peer takes prompts as tokens, with their numbers of new tokens, and returns those tokens.
"""

import contextlib

import ctranslate2
import torch
from ctranslate2.converters import TransformersConverter
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig


def converted(kind, name, home):
    folder = TransformersConverter(name).convert(str(home / name.replace("/", "-")))
    return kind(folder, compute_type="float32", intra_threads=1)


@torch.inference_mode()
def fixed_batch(net, work):
    side = "right" if net.config.is_encoder_decoder else "left"
    prompts = [torch.tensor(prompt) for prompt, _ in work]
    ids, mask = (
        pad_sequence(each, True, padding_side=side)
        for each in (prompts, list(map(torch.ones_like, prompts)))
    )
    most = max(count for _, count in work)
    found = net.generate(
        ids, attention_mask=mask, max_new_tokens=most, eos_token_id=None, pad_token_id=0
    )
    new = found[:, -most:].tolist()
    return [tokens[:count] for tokens, (_, count) in zip(new, work, strict=True)]


def loop(net, work):
    return [fixed_batch(net, [each])[0] for each in work]


@contextlib.contextmanager
def continuous_batching(net, page_size):
    """Its manager lives on between rounds, as a server's would, and so keeps shared prefixes."""
    cache = ContinuousBatchingConfig(
        page_size=page_size, num_blocks=12288 // page_size, max_batch_tokens=512
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    with net.continuous_batching_context_manager(
        greedy, continuous_batching_config=cache
    ) as manager:

        def generate(work):
            names = [manager.add_request(prompt, max_new_tokens=count) for prompt, count in work]
            results = [manager.get_result(timeout=600) for _ in work]
            tokens = {each.request_id: each.generated_tokens for each in results}
            return [tokens[name] for name in names]

        yield generate


def ctranslate(engine, tokenizer, work, shared=0):
    """All requests at once. A row leaves the batch when it has its tokens."""
    prompts = [tokenizer.convert_ids_to_tokens(prompt) for prompt, _ in work]
    found = [[] for _ in work]

    def take(step):
        found[step.batch_id].append(step.token_id)
        return len(found[step.batch_id]) >= work[step.batch_id][1]

    options = {"callback": take, "beam_size": 1, "end_token": [tokenizer.vocab_size - 1]}
    if isinstance(engine, ctranslate2.Translator):
        engine.translate_batch(prompts, **options)
    else:
        static = prompts[0][:shared] or None
        rests = [each[shared:] for each in prompts]
        engine.generate_batch(
            rests, static_prompt=static, include_prompt_in_result=False, **options
        )
    return found
