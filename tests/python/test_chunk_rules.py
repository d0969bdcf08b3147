"""The Python client's schedule of chunks, in simulated time."""

import json
import math
import random

import numpy as np
import pytest
from grpc import StatusCode

import reflexd
from harness import ROOT
from reflexd import v1
from reflexd._chunks import Chunk, Schedule
from reflexd._errors import error_for
from reflexd._history import History, keep

CASES = json.loads((ROOT / "tests/data/chunk_rules.json").read_text())["cases"]
RATE = 50


def given(call):
    try:
        return float(call())
    except reflexd.Error as error:
        return error.code.name


@pytest.mark.parametrize("name", CASES)
def test_the_rules_of_every_client(name):
    case = CASES[name]
    schedule = Schedule(
        case.get("rate", 1), case.get("blend", True), case.get("history", 0)
    )
    for event in case["events"]:
        match event:
            case ["reply", time, actions, *more]:
                terms = case.get("terms", {}) | dict(*more)
                version = terms.pop("version", 1)
                chunk = Chunk(np.float32(actions), version, v1.ChunkTerms(**terms))
                schedule.accept(chunk, time)
            case ["fail", code]:
                schedule.fail(error_for(StatusCode[code], "from the rules"))
            case ["gives", expected]:
                assert given(schedule.action) == expected, event
            case [kind, time, *expected]:
                try:
                    schedule.advance(time)
                except reflexd.Error as error:
                    assert [error.code.name] == expected, event
                    continue
                asks = schedule.wants_chunk
                assert asks == (kind == "ask" or "asks" in expected), event
                assert (asks and schedule.waits) == (kind == "ask"), event
                if asks:
                    schedule.ask(time)
                if kind == "step":
                    assert given(schedule.action) == expected[0], event


def play(dice, times, plan, blend=True, **terms):
    """Gives each time's action, with replies that take 100 ms give or take 50."""
    schedule, terms = Schedule(RATE, blend, 0), v1.ChunkTerms(**terms)
    schedule.advance(first_asked := -dice.uniform(0.05, 0.15))
    schedule.ask(first_asked)
    chunk, arrives = Chunk(plan(0), 1, terms), 0
    for now in times:
        if arrives <= now:
            schedule.accept(chunk, arrives)
            arrives = math.inf
        schedule.advance(now)
        if schedule.wants_chunk:
            schedule.ask(now)
            chunk = Chunk(plan(now), 1 + int(now // 5), terms)
            arrives = now + dice.uniform(0.05, 0.15)
        yield schedule.action()


def a_minute(loop, dice):
    now = 0
    for tick in range(1, 60 * RATE):
        yield now
        if loop == "sleeps a period after its work":
            now += dice.uniform(1, 1.1) / RATE
        elif loop == "stalls, and catches up" and dice.random() < 0.01:
            now += 3 / RATE
        else:
            now = max(now, (tick + dice.uniform(0, 0.4)) / RATE)


@pytest.mark.parametrize("blend", [False, True])
@pytest.mark.parametrize("horizon", [24, 100])
@pytest.mark.parametrize(
    "loop", ["jitters", "sleeps a period after its work", "stalls, and catches up"]
)
def test_no_tick_of_a_minute_lacks_its_action_or_is_more_than_one_off(
    loop, horizon, blend
):
    dice = random.Random(horizon + blend)
    times = list(a_minute(loop, dice))

    def plan(time):  # Each action is the time that it is planned for, in ticks.
        return np.float32(time * RATE + np.arange(horizon))

    actions = np.array(list(play(dice, times, plan, blend)))
    assert np.abs(actions - np.array(times) * RATE).max() <= 1


def test_the_guards_hold_exactly_whatever_is_planned():
    dice, rng = random.Random(1), np.random.default_rng(1)
    change, highest = np.float32([0.1, 0.3, np.inf]), np.float32([0.7, np.inf, 1])
    played = play(
        dice,
        a_minute("stalls, and catches up", dice),
        lambda _: np.float32(rng.normal(size=3) + rng.normal(size=(24, 3))),
        action_min=-highest,
        action_max=highest,
        max_action_change=change,
    )
    actions = np.float64(list(played))
    moves = np.abs(np.diff(actions, axis=0))
    assert (np.abs(actions) <= highest).all() and (moves <= change).all()
    assert (moves.max(axis=0) > [0.09, 0.29, 1]).all()


def test_a_history_copies_arrays_and_fills_a_gap_with_what_came_after_it():
    history, frame = History(4), np.uint8([1])
    for ticks, expected in (4, "1111"), (1, "1112"), (0, "1113"), (2, "1344"):
        history.add(keep({"top": frame}), ticks)
        frame += 1
        stacked = history.inputs()["top"]
        assert stacked.dtype == np.uint8
        assert stacked.tolist() == [[int(digit)] for digit in expected]
    history.add(keep({"top": [1, 2]}), 1)
    with pytest.raises(reflexd.InvalidArgumentError, match="tick to tick"):
        history.inputs()
