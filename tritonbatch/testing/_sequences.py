"""Makes a short sequence of each sample, so that sequences can be compared like requests."""

import dataclasses
import itertools
from typing import Any

from ..client import InferenceError
from ..client._arrays import parts_of
from ._local import LocalModel, Request

_ids = itertools.count(1)


def as_sequences(model: LocalModel, requests: list[Request], middle: Request) -> list[Any]:
    """For each request, the outputs of the sequence of it, `middle` and it again.

    The sequences are interleaved and start at different times, so their states differ in age.
    """
    planned = []
    for number, request in enumerate(requests):
        name = next(_ids)
        for chunk, each in enumerate((request, middle, request)):
            flags = {"sequence_start": chunk == 0, "sequence_end": chunk == 2}
            sent = dataclasses.replace(each, sequence_id=name, **flags)  # type: ignore[arg-type]
            planned.append((chunk + number % 2, number, sent))
    planned.sort(key=lambda each: each[:2])
    answers = model.execute([sent for _, _, sent in planned])
    results: list[Any] = [{} for _ in requests]
    for (_, number, sent), answer in zip(planned, answers, strict=True):
        if isinstance(results[number], InferenceError):
            continue
        if isinstance(answer, dict):
            for name_of_output, value in answer.items():
                results[number].setdefault(name_of_output, []).extend(parts_of(value))
        elif sent.sequence_start or sent.sequence_end:
            results[number] = answer  # A fault of `middle` is reported for that sample itself.
    return results
