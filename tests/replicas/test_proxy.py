"""What must pass through a proxy that ends TLS and balances by request."""

import asyncio
import json

import numpy as np
import pytest
import tritonclient.grpc
from harness import calls_in, same
from tls import make_certificate

from tritonbatch.client import AsyncClient, Client, InferenceError

REQUESTS = [{"x": [[number] * (1 + number % 5)]} for number in range(40)]


def seen(fleet, model):
    return [call for name in fleet.replicas for call in calls_in(fleet.folder / name / model)]


def test_one_client_reaches_both_replicas_with_its_priority_and_parameters(
    fleet, protocol, scheduler
):
    async def ask():
        async with fleet.client(protocol, scheduler, AsyncClient) as client:
            return await client.infer(REQUESTS, 2, parameters={"add": 7})

    with fleet.client(protocol, scheduler) as client:
        seen(fleet, scheduler)
        blocking = client.infer(REQUESTS, 2, parameters={"add": 7})
    for answers in (blocking, asyncio.run(ask())):
        assert {each["replica"].item() for each in answers} == {b"first", b"second"}
        for request, answer in zip(REQUESTS, answers, strict=True):
            same(answer["y"], np.array(request["x"]) + len(request["x"][0]) + 7)
    assert {(each["priority_level"], each["add"]) for each in seen(fleet, scheduler)} == {(2, 7)}


def test_plain_tritonclient_s_priority_reaches_the_model(fleet, scheduler):
    x = tritonclient.grpc.InferInput("x", [1, 1], "INT64").set_data_from_numpy(np.array([[5]]))
    address, trusted = fleet.urls["grpcs"].partition("//")[2], str(fleet.ca_file)
    seen(fleet, scheduler)
    with tritonclient.grpc.InferenceServerClient(
        address, ssl=True, root_certificates=trusted
    ) as client:
        client.infer(scheduler, [x], priority=1)
    assert [each["priority_level"] for each in seen(fleet, scheduler)] == [1]


def test_a_certificate_of_another_authority_is_not_trusted(fleet, protocol, tmp_path):
    async def ask(ca_file):
        async with AsyncClient(fleet.urls[protocol], "inline", ca_file=ca_file) as client:
            await client.infer(REQUESTS[0])

    for ca_file in (None, make_certificate(tmp_path)[0]):
        with pytest.raises(InferenceError, match=r"(?i)certificate"):
            Client(fleet.urls[protocol], "inline", ca_file=ca_file)
        with pytest.raises(InferenceError, match=r"(?i)certificate"):
            asyncio.run(ask(ca_file))


def test_streams_pass_whole_and_in_order(fleet):
    async def read(client, start):
        return [each["value"].item() async for each in client.stream({"start": start})]

    async def ask():
        async with fleet.client("grpcs", "steps", AsyncClient) as client:
            return await asyncio.gather(*(read(client, start) for start in range(1, 9)))

    assert asyncio.run(ask()) == [list(range(start, 0, -1)) for start in range(1, 9)]
    with fleet.client("grpcs", "steps") as client:
        assert [each["value"].item() for each in client.stream({"start": 4})] == [4, 3, 2, 1]


def test_each_sequence_stays_on_its_replica(fleet, protocol):
    async def add_up(client, step):
        async with client.sequence() as sequence:
            return [await sequence.infer({"x": step}) for _ in range(6)]

    async def ask():
        async with fleet.client(protocol, "sums", AsyncClient) as client:
            return await asyncio.gather(*(add_up(client, step) for step in range(1, 9)))

    sequences = asyncio.run(ask())
    with fleet.client(protocol, "sums") as client, client.sequence() as sequence:
        sequences.append([sequence.infer({"x": 9}) for _ in range(6)])
    for step, answers in enumerate(sequences, 1):
        assert [each["total"].item() for each in answers] == [step * n for n in range(1, 7)]
        assert len({each["replica"].item() for each in answers}) == 1
    assert len({answers[0]["replica"].item() for answers in sequences}) == 2


def test_bench_measures_both_replicas(fleet, protocol, command, tmp_path):
    seen(fleet, "inline")
    words = ["--url", fleet.urls[protocol], "--ca-file", fleet.ca_file, "--concurrency=4"]
    status, text = command("bench", "inline", *words, "--seconds=0.5")
    assert status == 0, text
    assert json.loads((tmp_path / "bench/results.json").read_text())["results"][0]["throughput"] > 0
    assert min(len(calls_in(fleet.folder / name / "inline")) for name in fleet.replicas) > 4
