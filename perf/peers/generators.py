"""CTranslate2 in the benchmark's own process, so that it pays for no server.

It takes prompts as tokens, with their numbers of new tokens, and returns those tokens.
"""

import ctranslate2
from ctranslate2.converters import TransformersConverter


def converted(kind, name, home):
    folder = TransformersConverter(name).convert(str(home / name.replace("/", "-")))
    return kind(folder, compute_type="float32", intra_threads=1)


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
