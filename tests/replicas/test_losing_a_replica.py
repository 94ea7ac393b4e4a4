"""A replica is stopped or killed while requests are under way."""

import asyncio
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import same, until

from tritonbatch.client import AsyncClient, Client, InferenceError


def end(replica, how):
    """A stop goes to the server alone, as in Kubernetes. A kill takes its models with it."""
    (os.kill if how == signal.SIGTERM else os.killpg)(replica.process.pid, how)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_under_load_no_answer_is_wrong_and_retries_hide_the_loss(fleet, how):
    numbers, finished = itertools.count(), threading.Event()
    answered, unavailable = [], []

    def next_request():
        number = next(numbers)
        return {"x": np.full((1, 1 + number % 5), number)}

    def judge(request, answer):
        same(answer["y"], request["x"] + request["x"].shape[1])
        answered.append(answer["replica"].item())

    async def ask_without_blocking(client):
        async with client:
            while not finished.is_set():
                request = next_request()
                judge(request, await client.infer(request))

    def call(protocol, model, kind, retries):
        client = fleet.client(protocol, model, kind, retries=retries)
        if kind is AsyncClient:
            return asyncio.run(ask_without_blocking(client))
        with client:
            while not finished.is_set():
                request = next_request()
                try:
                    judge(request, client.infer(request))
                except InferenceError as error:
                    assert (error.code, retries) == ("UNAVAILABLE", 0), error
                    unavailable.append(error)

    clients = [(Client, 0), (Client, 0), (Client, 6), (AsyncClient, 6)]
    callers = list(itertools.product(fleet.urls, ("inline", "preemptive"), clients))
    with ThreadPoolExecutor(len(callers)) as pool:
        running = [pool.submit(call, *each[:2], *each[2]) for each in callers]
        try:
            until(lambda: answered.count(b"first") > 300)
            end(fleet.replicas["first"], how)
            status = fleet.replicas["first"].process.wait(30)
            later = len(answered) + 300
            until(lambda: len(answered) > later)
        finally:
            finished.set()
            for each in running:
                each.result()
    assert set(answered[-100:]) == {b"second"}
    assert status == 0 if how == signal.SIGTERM else unavailable


def test_a_stopped_replica_finishes_what_it_holds(fleet, protocol, scheduler):
    folders = [fleet.folder / name / scheduler for name in fleet.replicas]
    for folder in folders:
        (folder / "go").unlink(missing_ok=True)
        (folder / "calls").write_text("")
    first = fleet.replicas["first"]
    with fleet.client(protocol, scheduler) as client, ThreadPoolExecutor(8) as pool:
        held = [pool.submit(client.infer, {"x": [[-number]]}) for number in range(1, 9)]
        until(lambda: all((folder / "calls").read_text() for folder in folders))
        with pytest.raises(TimeoutError):
            held[-1].result(0.5)  # Meanwhile the rest reach their queues.
        end(first, signal.SIGTERM)
        until(lambda: "Signal (15) received" in first.log)
        with pytest.raises(TimeoutError):
            held[-1].result(2)
        for folder in folders:
            (folder / "go").touch()
        answers = [each.result(30) for each in held]
    assert [each["y"].item() for each in answers] == [1 - number for number in range(1, 9)]
    assert sum(each["replica"].item() == b"first" for each in answers) >= 3
    assert first.process.wait(30) == 0


def test_a_sequence_or_stream_of_a_killed_replica_fails_and_never_starts_over(fleet):
    with (
        fleet.client("grpcs", "sums", retries=6) as sums,
        fleet.client("grpcs", "steps", retries=6) as steps,
    ):
        streams = [steps.stream({"start": 300}) for _ in range(4)]
        values = [[next(stream)["value"].item()] for stream in streams]
        with sums.sequence() as sequence:
            replica = fleet.replicas[sequence.infer({"x": 5})["replica"].item().decode()]
            end(replica, signal.SIGKILL)
            replica.process.wait()
            for is_last in (False, False, True):
                with pytest.raises(InferenceError):
                    sequence.infer({"x": 1}, last=is_last)
        broken = 0
        for stream, found in zip(streams, values, strict=True):
            try:
                found.extend(each["value"].item() for each in stream)
                assert len(found) == 300
            except InferenceError as error:
                assert error.code in ("UNAVAILABLE", "CANCELLED")  # The proxy resets the stream.
                broken += 1
            assert found == list(range(300, 300 - len(found), -1))
        assert 0 < broken < 4


def test_a_request_that_kills_a_cuda_context_is_not_sent_on(fleet, protocol, scheduler):
    notes = [fleet.folder / name / scheduler / "calls" for name in fleet.replicas]
    for each in notes:
        each.write_text("")
    with (
        fleet.client(protocol, scheduler, retries=4) as client,
        pytest.raises(InferenceError) as died,
    ):
        client.infer({"x": [[-999]]})
    assert (died.value.code, "fatal" in died.value.message) == ("INTERNAL", True)
    assert sum(each.read_text().count("-999") for each in notes) == 1
