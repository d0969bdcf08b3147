"""Canaries, shadows and comparisons, with robots that report to real servers."""

import contextlib
import itertools
import json
import re
import resource
import shlex
from typing import NamedTuple

import numpy as np
import pytest

import reflexd
from harness import PATIENCE, emulated_gpu, wait_for
from manual_pages import blocks, commands, shows
from reflexd import v1
from small_policies import policy

ROBOTS = [f"go2-{i}" for i in range(1, 17)]
CHOSEN = ROBOTS[:6]
_names = (f"model{i}" for i in itertools.count())


class Policy(NamedTuple):
    """One of the small policies, with two inputs, and its NumPy twin."""

    gain: float
    recurrent: bool = True

    def file(self):
        return policy(gain=self.gain, recurrent=self.recurrent, size=2)

    def actions(self, episode):
        """For observations [steps, robots, 2]."""
        return self.gain * (episode.cumsum(0) if self.recurrent else episode)


OLD, NEW = Policy(1), Policy(2)
SEEN = np.random.default_rng(0).normal(size=(12, len(ROBOTS), 2)).astype(np.float32)


def deploy(client, *policies, name=None):
    """A new model, whose first version is active."""
    name = name or next(_names)
    for each in policies or (OLD, NEW):
        client.models.upload(name, each.file(), hold=True)
    return name


def client_of(server):
    """A copy of a reset that arrived after the close would count as a further step."""
    return reflexd.Client(server.address, resend=False)


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def model(client):
    return deploy(client)


def run_episodes(client, model, returns, robots=ROBOTS):
    """Each row of `returns` is an episode of two steps, terminated if negative."""
    with client.vector_session(model, robots) as fleet:
        for row in np.asarray(returns, np.float32):
            for ends in (False, True):
                fleet.step(SEEN[0, : len(robots)])
                fleet.report(
                    row / 2, terminated=ends & (row < 0), truncated=ends & (row >= 0)
                )


def fleet_returns(gain, seed=0):
    """Ten episodes of each robot, which is better by `gain` if it is chosen."""
    rng = np.random.default_rng(seed)
    levels = rng.normal(size=len(ROBOTS)) + gain * np.isin(ROBOTS, CHOSEN)
    return levels + rng.normal(size=(10, len(ROBOTS)))


def versions_of(fleet):
    return list(fleet.last.versions)


def test_a_canary_takes_the_sessions_that_it_names(server, client, model):
    server.ctl("canary", model, 2, "--sessions", "go2-1,go2-7", "--sessions", "go2-1")
    assert client.models.get(model).canary_sessions == ["go2-1", "go2-7"]
    assert "canary 2 named" in server.ctl("versions", model).stdout
    with client.vector_session(model, ROBOTS) as fleet:
        fleet.step(SEEN[0])
        assert versions_of(fleet) == [1 + (r in ("go2-1", "go2-7")) for r in ROBOTS]

        client.models.set_canary(model, 2, sessions="go2-2")
        fleet.reset()
        fleet.step(SEEN[0])
        assert versions_of(fleet) == [1 + (r == "go2-2") for r in ROBOTS]


def test_compare_names_a_better_version(server, client, model):
    client.models.set_canary(model, 2, sessions=CHOSEN)
    returns = fleet_returns(gain=3)
    run_episodes(client, model, returns)

    answer = json.loads(server.ctl("compare", model, 1, 2, "--json").stdout)
    assert answer["better"] == 2
    groups = returns[:, 6:], returns[:, :6]
    for number, (got, own) in enumerate(zip(answer["versions"], groups, strict=True)):
        assert (got["version"], got["robots"]) == (number + 1, own.shape[1])
        assert (got["episodes"], got["steps"]) == (own.size, 2 * own.size)
        assert (got["terminations"], got["mean_episode_steps"]) == ((own < 0).sum(), 2)
        assert got["mean_return"] == pytest.approx(own.mean(), abs=1e-6)
        interval = got["return_interval"]
        assert interval["low"] < got["mean_return"] < interval["high"]
        assert 0 < got["latency_p50_seconds"] <= got["latency_p99_seconds"]
    assert answer["difference"] == pytest.approx(groups[1].mean() - groups[0].mean())
    assert client.models.compare(model, 2, 1).better == 2
    assert client.models.compare(model).better == 2
    assert [v.episodes for v in client.models.outcomes(model, last=600)] == [100, 60]
    assert client.models.compare(model, last=1e-9).versions[0].episodes == 0

    def metric(name, more=""):
        return server.metric(f'reflexd_{name}{{model="{model}",version="1"{more}}}')

    own = groups[0]
    assert metric("episodes_total", ',end="terminated"') == (own < 0).sum()
    assert metric("episode_steps_total") == 200
    assert metric("episode_positive_return_total") == pytest.approx(own[own > 0].sum())
    assert metric("episode_negative_return_total") == pytest.approx(-own[own < 0].sum())


def test_compare_names_no_version_without_evidence(server, client, model):
    answer = json.loads(server.ctl("compare", model, 1, 2, "--json").stdout)
    assert answer["better"] is None and "from 2 robots" in answer["explanation"]
    assert [(v["episodes"], v["mean_return"]) for v in answer["versions"]] == [
        (0, None)
    ] * 2

    client.models.set_canary(model, 2, sessions=CHOSEN)
    run_episodes(client, model, fleet_returns(gain=0))
    answer = client.models.compare(model)
    assert not answer.HasField("better") and "chance" in answer.explanation
    assert answer.difference_interval.low < 0 < answer.difference_interval.high


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize(("gain", "better"), [(0, 0), (-8, 1)])
def test_a_new_floor_is_not_blamed_on_the_canary(client, model, renamed, gain, better):
    earlier = [f"old-{robot}" for robot in ROBOTS] if renamed else ROBOTS
    run_episodes(client, model, np.tile(fleet_returns(gain=0) + 20, (3, 1)), earlier)
    client.models.set_canary(model, 2, sessions=CHOSEN)
    run_episodes(client, model, fleet_returns(gain))
    for versions in (1, 2), (2, 1):
        answer = client.models.compare(model, *versions)
        assert answer.better == better
        if not (better or renamed):
            assert "version 1's own return has changed" in answer.explanation


def test_the_first_falls_prove_nothing_if_only_ends_are_reported(client, model):
    def run(fleet, steps, **outcome):
        for _ in range(steps):
            fleet.step(SEEN[0, :8])
        if outcome:
            fleet.report(**{k: np.full(8, value) for k, value in outcome.items()})

    with (
        client.vector_session(model, ROBOTS[:8]) as fallen,
        client.vector_session(model, ROBOTS[8:]) as walking,
    ):
        run(walking, 10, rewards=1, truncated=True)
        client.models.set_canary(model, 2, share=1)
        run(walking, 9)
        run(fallen, 1, rewards=0, terminated=True)
        run(fallen, 1)
        answer = client.models.compare(model)
        assert answer.better == 0 and "have not ended" in answer.explanation

        run(walking, 1, rewards=0, terminated=True)
    assert client.models.compare(model).better == 1


def test_an_episode_that_two_versions_ran_counts_for_neither(client):
    model = deploy(client, Policy(1, False), Policy(2, False))
    with client.session(model) as robot:
        robot.step([0, 0])
        robot.report(1)
        client.models.activate(model, 2)
        for _ in range(2):
            robot.step([0, 0])
            robot.report(5, truncated=True)
    first, second = client.models.compare(model, 1, 2).versions
    assert (first.episodes, second.episodes, second.mean_return) == (0, 1, 5)


def test_a_report_counts_once_and_a_repeated_episode_counts_again(
    server, client, model
):
    step = v1.EvaluateStepRequest(
        model=model, sessions=["a"], steps=[0], inputs=[v1.Tensor(values=[1, 2])]
    )
    report = v1.Report(steps=[0], versions=[1], rewards=[7], terminated=[True])
    report.episodes.add(row=0, total_reward=7, steps=1)
    close = v1.CloseSessionsRequest(model=model, sessions=["a"], reports=[report])
    with server.inference() as stub:
        for episodes in (1, 2):
            stub.EvaluateStep(step)
            stub.CloseSessions(close)
            stub.CloseSessions(close)  # As if the first reply had been lost.
            assert client.models.compare(model, 1, 2).versions[0].episodes == episodes


def test_activate_now_moves_recurrent_sessions_as_a_new_episode(server, client, model):
    with client.vector_session(model, ROBOTS) as fleet:
        fleet.step(SEEN[0])
        client.models.activate(model, 2)
        assert fleet.step(SEEN[1]) == pytest.approx(OLD.actions(SEEN)[1], abs=1e-5)

        server.ctl("activate", model, 2, "--now")
        for step, expected in enumerate(NEW.actions(SEEN[2:5])):
            assert fleet.step(SEEN[2 + step]) == pytest.approx(expected, abs=1e-5)
            assert set(fleet.last.started) == {step == 0}

        # The order to leave version 1 does not outlast its return.
        client.models.activate(model, 1)
        fleet.reset()
        fleet.step(SEEN[0])
        client.models.activate(model, 2)
        fleet.step(SEEN[1])
        assert set(versions_of(fleet)) == {1}


def test_ending_a_canary_now_moves_its_sessions(server, client, model):
    client.models.set_canary(model, 2, sessions=CHOSEN)
    with client.vector_session(model, ROBOTS) as fleet:
        fleet.step(SEEN[0])
        client.models.end_canary(model)
        fleet.step(SEEN[1])
        assert versions_of(fleet).count(2) == len(CHOSEN)
        server.ctl("canary", model, "--off", "--now")
        fleet.step(SEEN[2])
        assert set(versions_of(fleet)) == {1}
        assert list(fleet.last.started) == [robot in CHOSEN for robot in ROBOTS]


def await_ending(client, model):
    return wait_for(
        "the canary to end", lambda: client.models.get(model).ended_canary.reason
    )


def test_a_worse_canary_ends_itself_and_yields_to_the_operator(server, client, model):
    # The watch passes over the models in order, so once this one's canary has ended,
    # it has looked at the other too.
    later = deploy(client, name=f"{model}-later")

    def let_fail(name, *bystanders):
        server.ctl(
            "canary", name, 2, "--sessions", ",".join([*CHOSEN, "x"]), "--end-if-worse"
        )
        for bystander in bystanders:
            bystander.step([0, 0])
        # The canary's robots run first, so that it cannot end under them.
        returns = fleet_returns(gain=-10)
        run_episodes(client, name, returns[:, :6], CHOSEN)
        run_episodes(client, name, returns[:, 6:], ROBOTS[6:])
        return await_ending(client, name)

    with client.session(model, "x") as robot:
        assert "version 1 is better" in let_fail(model, robot)
        assert robot.last.versions[0] == 2
        action = robot.step(SEEN[0, 0])
        assert (*robot.last.versions, *robot.last.started) == (1, True)
        assert action == pytest.approx(OLD.actions(SEEN)[0, 0], abs=1e-5)
    (event,) = wait_for(
        "the log",
        lambda: [e for e in server.events("canary_ended") if e["model"] == model],
    )
    assert event["version"] == 2 and "better" in event["reason"]
    assert "version 2 ended itself" in server.ctl("describe", model).stdout
    assert server.metric(f'reflexd_canary_ended{{model="{model}"}}') == 1
    assert client.models.compare(model).better == 1

    client.models.set_canary(model, 2, sessions=CHOSEN, end_if_worse=True)
    run_episodes(client, model, fleet_returns(gain=10))
    let_fail(later)
    info = client.models.get(model)
    assert info.canary_version == 2 and not info.HasField("ended_canary")


@pytest.mark.parametrize("verdict", ["clamp", "refuse"])
def test_a_canary_that_breaks_guards_ends_itself(server, client, verdict):
    model = deploy(client, Policy(1, False), Policy(2, False))
    server.ctl("set", model, "action-min=-9", "action-max=9", f"on-violation={verdict}")
    client.models.set_canary(model, 2, sessions=["a"], max_violations=2)

    def violate(session, times):
        with client.session(model, session) as robot:
            for _ in range(times):
                with contextlib.suppress(reflexd.OutOfRangeError):
                    robot.step([1000, 0])

    violate("b", 5)
    violate("a", 2)
    assert [v.guard_violations for v in client.models.compare(model).versions] == [5, 2]
    assert client.models.get(model).canary_version == 2
    violate("a", 1)
    assert await_ending(client, model).startswith("3 of its steps broke a guard")


def assert_reports(report, differences):
    size = np.abs(differences).reshape(-1, 2)
    assert (report.steps, report.failed_steps) == (len(size), 0)
    for got, own in zip(
        [report.difference, *report.elements], [size, *size.T], strict=True
    ):
        expected = own.mean(), np.sqrt((own**2).mean()), own.max()
        figures = got.mean_absolute, got.root_mean_square, got.largest
        assert figures == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("live_recurrent", [True, False])
@pytest.mark.parametrize("shadow_recurrent", [True, False])
def test_a_shadow_has_its_own_state_and_reaches_no_robot(
    client, live_recurrent, shadow_recurrent
):
    live, shadow = Policy(1, live_recurrent), Policy(2, shadow_recurrent)
    model = deploy(client, live, shadow)
    client.models.set_shadow(model, 2)
    differences = []
    with client.vector_session(model, ROBOTS) as fleet:
        for episode in SEEN[:7], SEEN[7:]:
            fleet.reset()
            actions = np.array([fleet.step(observations) for observations in episode])
            assert actions == pytest.approx(live.actions(episode), abs=1e-5)
            differences += list(shadow.actions(episode) - actions)
    report = client.models.get_shadow(model)
    assert_reports(report, np.array(differences))
    step, robot, _ = np.unravel_index(np.abs(differences).argmax(), SEEN.shape)
    assert (report.largest_session, report.largest_step) == (ROBOTS[robot], step)


def test_a_shadow_runs_on_a_gpu(serve):
    server = serve("--device=cuda", env=emulated_gpu())
    with client_of(server) as client:
        model = deploy(client)
        assert client.models.get(model, version=2).placement.device == "cuda"
        client.models.set_shadow(model, 2)
        episode = SEEN[:3, :2]
        with client.vector_session(model, 2, timeout=PATIENCE) as fleet:
            for steps, observations in enumerate(episode, 1):
                fleet.step(observations)
                # The emulator is so slow that the shadow would skip a backlog.
                report = client.models.get_shadow(model)
                assert report.steps == 2 * steps
        assert_reports(report, NEW.actions(episode) - OLD.actions(episode))


def test_a_shadow_of_the_same_weights_follows_misses_retries_and_guards(server, client):
    model = deploy(client, OLD, OLD)
    server.ctl("set", model, "max-action-change=0.05")
    marks, states = [], []
    with server.inference() as stub:

        def step(number, after=None):
            request = v1.EvaluateStepRequest(
                model=model,
                sessions=["a"],
                steps=[number],
                resets=[after is None],
                inputs=[v1.Tensor(values=SEEN[number, 0])],
                return_states=True,
                marks=[] if after is None else [marks[after]],
                states=[] if after is None else [states[after]],
            )
            reply = stub.EvaluateStep(request)
            assert stub.EvaluateStep(request).outputs == reply.outputs
            marks.append(reply.marks[0])
            states.append(reply.states[0])

        step(0)
        client.models.set_shadow(model, 2)
        step(1, after=0)  # The shadow has not seen this episode start.
        step(2)
        # The robot gives up on steps 4 and 5.
        for number, after in (3, 2), (4, 3), (5, 3), (6, 3), (7, 6):
            step(number, after)
    report = client.models.get_shadow(model)
    assert (report.steps, report.skipped_steps) == (6, 1)
    assert report.difference.largest == 0 and report.guard_violations > 0


def test_a_shadow_that_overflows_harms_no_robot(client):
    live, huge = Policy(1, False), Policy(1e38, False)
    model = deploy(client, live, huge)
    client.models.set_shadow(model, 2)
    with client.session(model) as robot:
        assert robot.step([9, 9]) == pytest.approx(live.actions(np.array([9, 9])))
    report = client.models.get_shadow(model)
    assert (report.steps, report.failed_steps) == (0, 1)


def test_a_shadow_says_that_it_waits_for_a_reset(server, client, model):
    with client.session(model) as robot:
        robot.step([0, 0])
        client.models.set_shadow(model, 2)
        robot.step([0, 0])
        assert "at its next reset" in server.ctl("shadow", model).stdout


def test_a_full_disk_spares_the_shadow_and_is_named_by_compare(serve):
    server = serve()
    with client_of(server) as client:
        model = deploy(client)
        client.models.set_shadow(model, 2)
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, limits[1]))
        run_episodes(client, model, fleet_returns(gain=0))
        assert client.models.get_shadow(model).steps == 320
        assert "are missing" in client.models.compare(model, 1, 2).explanation
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)


def test_a_shadow_is_kept_until_it_is_activated_or_revoked(client):
    model = deploy(client, OLD, NEW, NEW)
    models = client.models
    models.set_shadow(model, 2)
    models.update(model, keep_versions=1)
    assert [v.version for v in models.get(model).versions] == [1, 2, 3]
    models.revoke(model, 2)
    assert models.get(model).shadow_version == 0
    models.set_shadow(model, 3)
    models.activate(model, 3)
    with pytest.raises(reflexd.FailedPreconditionError, match="has no shadow"):
        models.get_shadow(model)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("canary 2", "--share or --sessions"),
        ("canary 2 --sessions a,,b", "empty id"),
        (f"canary 2 --sessions {'a' * 5000}", "the canary's sessions"),
        ("canary 1 --sessions a", "is the active one"),
        ("canary 2 --sessions a,a --end-if-worse", "at least two sessions"),
        ("canary 2 --sessions a --now", "for ending a canary"),
        ("canary --off --max-violations 1", "needs a share or sessions"),
        ("shadow 1", "is the active one"),
        ("shadow 9", "no version 9"),
        ("shadow 2 --off", "VERSION or --off"),
        ("shadow", "has no shadow"),
        ("compare", "has no canary"),
        ("compare 1", "two versions"),
        ("compare 2 2", "two different versions"),
        ("compare 1 9", "no version 9"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_command_is_refused_and_changes_nothing(
    server, client, model, command, message
):
    before = client.models.get(model)
    name, *arguments = command.split()
    done = server.ctl(name, model, *arguments, check=False)
    assert done.returncode != 0 and message in done.stderr
    assert client.models.get(model) == before


def test_a_rollout_outlasts_a_crash_but_not_its_model(serve):
    server = serve()
    with client_of(server) as client:
        model = deploy(client)
        client.models.set_canary(model, 2, sessions=CHOSEN, max_violations=0)
        client.models.set_shadow(model, 2)
        run_episodes(client, model, fleet_returns(gain=3))
        before = client.models.compare(model), client.models.get_shadow(model)
    server.kill()
    with client_of(server.start()) as client:
        assert (client.models.compare(model), client.models.get_shadow(model)) == before
        info = client.models.get(model)
        assert info.canary_sessions == CHOSEN
        assert info.canary_rules == v1.CanaryRules(max_violations=0)

        client.models.delete(model)
        deploy(client, name=model)
        assert client.models.outcomes(model) == []
        assert client.models.get(model).shadow_version == 0


def test_replicas_judge_together(serve, database):
    store = database.create()
    servers = [serve("--store", store, "--drain=0s") for _ in range(2)]
    with client_of(servers[0]) as a, client_of(servers[1]) as b:
        model = deploy(a)

        def set_canary(**terms):
            a.models.set_canary(model, 2, sessions=CHOSEN, **terms)
            b.models.compare(model)  # It catches up first.

        a.models.set_shadow(model, 2)
        set_canary()
        returns = fleet_returns(gain=3)
        run_episodes(a, model, returns[:, ::2], ROBOTS[::2])
        run_episodes(b, model, returns[:, 1::2], ROBOTS[1::2])
        answer = a.models.compare(model)
        assert [v.episodes for v in answer.versions] == [100, 60]
        assert answer.better == 2
        b.models.get_shadow(model)
        assert a.models.get_shadow(model).steps == 200

        # A robot that is not sure that its report arrived takes it to the other.
        report = v1.Report(steps=[0], versions=[1], rewards=[7], terminated=[True])
        report.episodes.add(row=0, total_reward=7, steps=1)
        step = v1.EvaluateStepRequest(
            model=model, sessions=["m"], steps=[0], inputs=[v1.Tensor(values=[1, 2])]
        )
        with servers[0].inference() as first, servers[1].inference() as second:
            first.EvaluateStep(step)
            step.MergeFrom(v1.EvaluateStepRequest(resets=[True], reports=[report]))
            step.steps[0] = 1
            for stub in first, second:
                stub.EvaluateStep(step)
        assert b.models.compare(model).versions[0].episodes == 101

        # Neither replica sees enough violations by itself.
        servers[0].ctl("set", model, "action-max=-2")
        set_canary(max_violations=1)
        with a.session(model, CHOSEN[0]) as one, b.session(model, CHOSEN[1]) as other:
            one.step([0, 0]), other.step([0, 0])
            for client, robot in (a, one), (b, other):
                assert await_ending(client, model).startswith("2 of its steps")
                robot.step([0, 0])
                assert (*robot.last.versions, *robot.last.started) == (1, True)


def test_the_guide(server, client, tmp_path):
    deploy(client, OLD, name="walk")
    (tmp_path / "new.onnx").write_bytes(NEW.file())
    shown = [text for kind, text in blocks("docs/rollouts.md") if kind == "console"]
    for command, promised in commands("".join(shown)):
        _, *words = shlex.split(command.replace("\\\n", ""))
        if words == ["shadow", "walk"]:
            run_episodes(client, "walk", 10 * fleet_returns(gain=0) + 15)
        if words[0] == "compare":
            run_episodes(client, "walk", 10 * fleet_returns(gain=3) + 15)
        printed = server.ctl(*words, cwd=tmp_path).stdout
        # Latency is in whatever unit suits it.
        alike = [re.sub(r"(?<=\d) m?s\b", " us", text) for text in (promised, printed)]
        assert shows(*alike, tolerance=None), f"$ {command}\n{printed}"
