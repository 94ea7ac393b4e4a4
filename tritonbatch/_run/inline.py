"""The default scheduler: finishes a list of requests before it returns, most urgent first."""

import math
import time

from .job import Group, Job, Link, Piece
from .runner import Runner

_SEND_SECONDS = 300e-6  # an early answer's round trip to the server
_BARELY = 0.1  # the share by which less urgent rows may delay an urgent call
_MOST_TRIES = 32  # at finding such rows


def run_inline(runner: Runner, jobs: list[Job], link: Link) -> None:
    """Leaves every job done. Some may have been sent early."""
    pieces = runner.admit(jobs)
    started = time.perf_counter()
    config = runner.signature.config
    if config.levels:
        _settle_levels(jobs, config.default_level)
    calls = _arrange(runner, pieces)
    runner.stats.stage_seconds["plan"] += time.perf_counter() - started
    sent: set[Job] = set()
    for index, call in enumerate(calls):
        then = calls[index + 1] if index + 1 < len(calls) else None
        if link.is_cancelled:
            runner.drop_cancelled(call, link.is_cancelled)
        runner.run(call, then, borrow=link.copies and not then)
        if then and link.send and config.levels > 1:
            for job in _early_answers(runner, jobs, calls, index):
                if job not in sent:
                    sent.add(job)
                    link.send(job)


def _settle_levels(jobs: list[Job], default: int) -> None:
    """Gives each request without a level the one that Triton's order of the list implies.

    A request with only the native priority looks like one with none. But Triton sorts the list by
    level, so it is at least as urgent as every request behind it.
    """
    behind = default
    for job in reversed(jobs):
        job.level = job.level or behind
        if job.level < behind:
            behind = job.level


def _arrange(runner: Runner, pieces: list[Piece]) -> list[list[Piece]]:
    calls: list[list[Piece]] = []
    while pieces:
        levels = {piece.job.level for piece in pieces}
        urgent, pieces = pieces, []
        if len(levels) > 1:
            level = min(levels)
            pieces = [piece for piece in urgent if piece.job.level != level]
            urgent = [piece for piece in urgent if piece.job.level == level]
        groups = _groups(urgent)
        planned = [call for group in groups for call in runner.plan(group)]
        if len(groups) > 1:
            position = {piece.job: index for index, piece in enumerate(urgent)}
            planned.sort(key=lambda call: position[call[0].job])
        calls += planned
        if pieces:
            pieces = _top_up(runner, calls[-1], pieces)
    return calls


def _groups(pieces: list[Piece]) -> list[list[Piece]]:
    first = pieces[0].group
    if all(piece.group is first for piece in pieces):
        return [pieces]
    groups: dict[Group, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.group, []).append(piece)
    return list(groups.values())


def _top_up(runner: Runner, call: list[Piece], waiting: list[Piece]) -> list[Piece]:
    """Moves into `call` the less urgent pieces that barely delay it, and returns the others."""
    alone = runner.seconds(call)
    if alone is None or alone == math.inf:
        return waiting
    most = alone * (1 + _BARELY) + _SEND_SECONDS
    alike = [piece for piece in waiting if piece.group == call[0].group]
    if (runner.seconds(call + alike) or 0) <= most:
        call += alike
    else:
        for piece in sorted(alike, key=lambda piece: piece.job.level)[:_MOST_TRIES]:
            if (runner.seconds([*call, piece]) or 0) <= most:
                call.append(piece)
    taken = set(call)
    return [piece for piece in waiting if piece not in taken]


def _early_answers(
    runner: Runner, jobs: list[Job], calls: list[list[Piece]], index: int
) -> list[Job]:
    """The finished jobs, if they should not wait for the calls after `index`."""
    level_ends = calls[index][0].job.level < calls[index + 1][0].job.level
    done = [job for job in jobs if job.done] if level_ends or index == 0 else []
    if level_ends or not done:
        return done
    # The first call holds the head of the list, which may have a native priority. Answering it
    # early may cost its equals 2% of their time.
    remaining = sum(runner.seconds(call) or math.inf for call in calls[1:])
    return done if remaining >= 50 * _SEND_SECONDS * len(done) else []
