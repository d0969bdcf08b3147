"""A step runs on the state that its robot last saw, or it is refused."""

import contextlib
import json
import queue
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import reflexd
from harness import CARTPOLE, wait_for
from reflexd import v1
from triton_support import client_of, stream_to, tensors

MODEL = f"--model=cart={CARTPOLE}"
MINE, THEIRS = [0, 0.05], [0.5, -0.2]
Code = grpc.StatusCode


def request(number, observation=MINE, session="s", **fields):
    return v1.EvaluateStepRequest(
        model="cart",
        sessions=[session],
        steps=None if number is None else [number],
        inputs=[v1.Tensor(values=observation)],
        **fields,
    )


class Raw:
    """A client of the bare protocol, on one connection or one stream of its own."""

    def __init__(self, server, streaming):
        options = [("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(server.address, options)
        self.stub = v1.InferenceStub(self._channel)
        self._requests = queue.SimpleQueue()
        self._replies = streaming and self.stub.StreamSteps(
            iter(self._requests.get, None)
        )

    def send(self, message):
        """The reply, with any refusal in its `error`."""
        if self._replies:
            self._requests.put(message)
            return next(self._replies)
        try:
            return self.stub.EvaluateStep(message, wait_for_ready=True)
        except grpc.RpcError as failure:
            error = v1.StepError(
                code=failure.code().value[0], message=failure.details()
            )
            return v1.EvaluateStepResponse(error=error)

    def step(self, *arguments, **fields):
        """The action, or the code of the refusal."""
        self.last = self.send(request(*arguments, **fields))
        if not self.last.HasField("error"):
            return self.last.outputs[0].values[0]
        return next(code for code in Code if code.value[0] == self.last.error.code)

    def run(self, steps, observation=MINE):
        return [self.step(number, observation) for number in range(steps)]

    def close_session(self):
        self.stub.CloseSessions(v1.CloseSessionsRequest(model="cart", sessions=["s"]))

    def close(self):
        self._requests.put(None)
        self._channel.close()


@pytest.fixture
def raw():
    with contextlib.ExitStack() as stack:
        yield lambda server, streaming=False: stack.enter_context(
            contextlib.closing(Raw(server, streaming))
        )


@pytest.fixture
def replicas(serve, database):
    store = database.create()

    def start(count, *flags):
        return [serve("--store", store, MODEL, *flags) for _ in range(count)]

    start.store = store
    return start


def episode(server, steps, observation=MINE):
    with reflexd.Client(server.address) as client:
        return list(client.evaluate("cart", [[observation]] * steps).ravel())


def with_mean(mean):
    model = json.loads(CARTPOLE.read_text())
    model["layers"][0]["parameters"]["mean"] = mean
    return json.dumps(model).encode()


def sequence_step(client, observation=MINE, **options):
    inputs = tensors({"observation": np.array([observation], np.float32)})
    result = client.infer("cart", inputs, sequence_id=7, **options)
    return result.as_numpy(result.get_response().outputs[0].name).item()


@pytest.mark.parametrize("loss", ["crash", "expiry", "close", "restart"])
def test_a_lost_session_without_numbers_never_starts_afresh(serve, raw, loss):
    server = serve(MODEL, "--session-ttl=1s" if loss == "expiry" else "--drain=0s")
    expected = episode(server, 1)
    robot = raw(server)
    assert robot.step(None, resets=[True]) == expected[0]
    if loss == "crash":
        server.kill()
        server.start()
    elif loss == "expiry":
        series = 'reflexd_sessions_expired_total{model="cart"}'
        wait_for("the expiry", lambda: server.metric(series))
    elif loss == "close":
        robot.close_session()
    else:
        server.restart()
    robot = raw(server)
    assert robot.step(None) == Code.NOT_FOUND
    assert '"resets":[true]' in robot.last.error.message
    assert "--reset" in server.ctl("step", "cart", "0,0.05", check=False).stderr
    assert robot.step(None, resets=[True]) == expected[0]


def test_a_sequence_never_meets_an_old_copy_on_a_replica(replicas):
    a, b = replicas(2)
    inputs = {"observation": np.array([MINE], np.float32)}
    with stream_to(a) as on_a, stream_to(b) as on_b:
        on_a.infer("cart", inputs, sequence_id=7, sequence_start=True)
        on_b.infer("cart", inputs, sequence_id=7, sequence_start=True)
        with pytest.raises(InferenceServerException, match="START flag"):
            on_a.infer("cart", inputs, sequence_id=7)
        on_b.infer("cart", inputs, sequence_id=7)
    with (
        client_of(b) as client,
        pytest.raises(InferenceServerException, match="number"),
    ):
        sequence_step(client)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("way_out", ["token", "reset"])
def test_a_reused_id_never_meets_an_old_copy_on_a_replica(
    replicas, raw, streaming, way_out
):
    a, b = replicas(2)
    expected = episode(a, 4)
    on_a, on_b = raw(a, streaming), raw(b, streaming)
    on_a.run(2, THEIRS)
    on_a.step(2, THEIRS, return_states=True)
    if way_out == "token":
        assert on_b.step(3, THEIRS, states=on_a.last.states) == episode(a, 4, THEIRS)[3]
        on_b.close_session()
    assert on_b.run(3) == expected[:3]
    assert on_a.step(3) == Code.NOT_FOUND
    assert on_b.step(3) == expected[3]


def test_another_episodes_token_takes_a_session_over_at_once(replicas, raw):
    a, b = replicas(2)
    on_a, on_b = raw(a), raw(b)
    on_a.run(1)
    on_a.step(1, return_states=True)
    token = on_a.last.states
    on_a.close_session()
    on_a.run(3, THEIRS)
    assert on_b.step(2, states=token) == episode(a, 3)[2]
    assert on_a.step(3) == Code.NOT_FOUND


def test_an_outage_leaves_a_new_connection_no_old_copy(replicas, database, raw):
    a, b = replicas(2)
    raw(a).run(3, THEIRS)
    database.stop()
    try:
        raw(b).run(3)
        assert raw(a).step(3) == Code.UNAVAILABLE
    finally:
        database.start()
    wait_for("both", lambda: all(s.events("store_connected") for s in (a, b)))
    robot = raw(a)
    wait_for("an answer", lambda: robot.step(3) != Code.UNAVAILABLE)
    assert robot.step(3) == Code.NOT_FOUND


def test_a_drain_keeps_a_session_with_marks_whoever_held_its_id(replicas, raw):
    a, b = replicas(2, "--drain=0s")
    raw(b).run(1)
    raw(b).close_session()
    robot = raw(a)
    robot.step(0, resets=[True], marks=[1])
    a.stop()
    assert raw(b).step(1, marks=robot.last.marks) == episode(b, 2)[1]


def test_a_draining_replica_saves_no_copy_that_its_robot_has_left(replicas, raw):
    a, b, c = replicas(3, "--drain=0s")
    raw(a).run(3, THEIRS)
    raw(b).run(3)
    a.stop()
    assert raw(c).step(3) == Code.NOT_FOUND
    b.stop()
    assert raw(c).step(3) == episode(c, 4)[3]


def test_two_clients_on_one_id_each_get_their_own_action(serve, connect):
    server = serve(MODEL)
    expected = episode(server, 5)
    mine = connect(server.address).session("cart", "s")
    assert [mine.step(MINE)[0] for _ in range(4)] == expected[:4]
    server.ctl("close", "cart", "s")
    theirs = connect(server.address).session("cart", "s")
    for _ in range(4):
        theirs.step(THEIRS)
    assert mine.step(MINE)[0] == expected[4]
    assert theirs.step(THEIRS)[0] == episode(server, 5, THEIRS)[4]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_client_without_marks_notices_another_on_its_id(serve, raw, streaming):
    server = serve(MODEL)
    mine, theirs = raw(server, streaming), raw(server, streaming)
    mine.run(4)
    theirs.close_session()
    theirs.run(4, THEIRS)
    assert mine.step(4) == Code.NOT_FOUND
    assert "another client" in mine.last.error.message
    # A new connection, as after a break, is taken for the session's own robot.
    assert raw(server).step(4, THEIRS) == episode(server, 5, THEIRS)[4]


@pytest.mark.parametrize("taken", [False, True], ids=["closed", "taken"])
@pytest.mark.parametrize("changed", [False, True], ids=["same", "new version"])
def test_a_reset_that_runs_twice_cannot_change_the_version(serve, raw, taken, changed):
    server = serve(MODEL)
    mine, theirs = raw(server), raw(server)
    mine.step(5, resets=[True])
    first = mine.last
    theirs.close_session()
    if taken:
        theirs.step(0, THEIRS)
    if changed:
        server.ctl("upload", "cart", CARTPOLE)
    mine.step(5, resets=[True])
    assert mine.last.versions == [first.versions[0] + changed]
    # The robot may have heard either reply.
    assert mine.step(6) == (Code.NOT_FOUND if changed else episode(server, 2)[1])


def test_a_late_copy_of_an_old_step_hides_no_other_client(serve, raw):
    server = serve(MODEL)
    mine, theirs = raw(server), raw(server)
    mine.run(4)
    theirs.close_session()
    mine.step(1, resets=[True])
    theirs.close_session()
    theirs.run(4, THEIRS)
    assert mine.step(4) == Code.NOT_FOUND
    assert "another client" in mine.last.error.message


@pytest.mark.parametrize("reset_at", [2, 5])
def test_a_closed_id_runs_again_on_two_routes_and_a_new_version(serve, raw, reset_at):
    server = serve(MODEL)
    routes, expected = (raw(server), raw(server)), episode(server, 7)
    assert [routes[n % 2].step(n) for n in range(7)] == expected
    routes[0].close_session()
    server.ctl("upload", "cart", CARTPOLE)
    again = [routes[n % 2].step(n, resets=[n == reset_at]) for n in range(8)]
    assert again == expected[:reset_at] + expected[: 8 - reset_at]


def test_one_client_may_use_several_routes_and_its_id_again(serve, raw):
    server = serve(MODEL)
    expected = episode(server, 5)
    routes = raw(server), raw(server, streaming=True)
    for length in (3, 5, 2, 5):
        for number in range(length):
            for route in routes[:: -1 if (number + length) % 2 else 1]:
                assert route.step(number, resets=[number == 0]) == expected[number]
        routes[0].close_session()


def test_a_mark_proves_the_state_and_makes_a_token_the_same_step(serve, raw):
    server = serve(MODEL)
    robot = raw(server)
    robot.step(0, return_states=True)
    first = robot.last
    assert robot.step(1, marks=[first.marks[0] ^ 1]) == Code.NOT_FOUND
    assert robot.step(1, marks=first.marks) == episode(server, 2)[1]
    second = robot.last
    robot.step(1, marks=first.marks, states=first.states)
    assert robot.last == second
    assert server.metric('reflexd_steps_total{model="cart"}') == 2


def test_a_copied_directory_continues_only_what_a_mark_proves(serve, raw, tmp_path):
    server = serve(MODEL)
    expected = episode(server, 4)
    robot = raw(server)
    robot.run(2, THEIRS)
    robot.step(0, session="marked")
    marks = robot.last.marks
    with client_of(server) as client:
        sequence_step(client, sequence_start=True)
    server.stop(signal.SIGINT)
    shutil.copytree(server.data_dir, tmp_path / "copy")

    robot = raw(server.start())
    assert robot.step(2, THEIRS) == episode(server, 3, THEIRS)[2]
    robot.close_session()
    assert robot.run(2) == expected[:2]
    server.stop(signal.SIGINT)
    shutil.rmtree(server.data_dir)
    shutil.copytree(tmp_path / "copy", server.data_dir)

    for start in (server.start, server.restart):
        robot = raw(start())
        assert robot.step(2) == Code.NOT_FOUND
        refused = pytest.raises(InferenceServerException, match="START flag")
        with client_of(server) as client, refused:
            sequence_step(client)
    assert robot.step(1, session="marked", marks=marks) == expected[1]


def test_a_restored_database_continues_only_what_a_mark_proves(
    replicas, serve, database, raw
):
    (server,) = replicas(1, "--drain=0s")
    robot = raw(server)
    robot.run(2)
    marks = robot.last.marks
    server.stop()
    restored = database.create()
    database.sql(restored, database.dump(replicas.store))
    server = serve("--store", restored)
    assert raw(server).step(2) == Code.NOT_FOUND
    assert raw(server).step(2, marks=marks) == episode(server, 3)[2]


@pytest.mark.parametrize("change", ["delete", "restart"])
def test_an_episode_does_not_go_on_under_other_statistics(
    serve, connect, tmp_path, change
):
    (tmp_path / "policy.json").write_bytes(CARTPOLE.read_bytes())
    server = serve(f"--model=cart={tmp_path / 'policy.json'}")
    client = connect(server.address)
    robot = client.session("cart")
    robot.step(MINE)
    if change == "delete":
        client.models.delete("cart", force=True)
        client.models.upload("cart", with_mean([1, 1]))
    else:
        server.kill()
        shutil.rmtree(server.data_dir)
        (tmp_path / "policy.json").write_bytes(with_mean([1, 1]))
        server.start()
    for _ in range(2):
        with pytest.raises(reflexd.FailedPreconditionError, match="statistics"):
            robot.step(MINE)
    robot.reset()
    assert robot.step(MINE)[0] == episode(server, 1)[0]


def test_a_token_follows_its_statistics_to_another_server(serve, connect):
    here, there = serve(MODEL), serve()
    client = connect(here.address)
    robot = client.session("cart", "s")
    robot.step(MINE)
    before_update = robot.state
    client.models.update_normalization("cart", [MINE, THEIRS], prior_count=1e6)
    robot.step(MINE)
    other = connect(there.address)
    other.models.upload("cart", client.models.download("cart").data)
    moved = other.session("cart", "s", state=robot.state)
    assert moved.step(MINE) == robot.step(MINE)
    assert np.isfinite(client.session("cart", "s", state=before_update).step(MINE))


def test_a_stateless_robot_follows_a_new_file(serve, connect, tmp_path):
    def write(weight):
        dense = {"weights": [[weight]], "bias": [0]}
        layers = [{"type": "dense", "out": 1, "parameters": dense}]
        model = {"inputs": [{"name": "x", "shape": [1]}], "layers": layers}
        (tmp_path / "gain.json").write_text(json.dumps(model))

    write(2)
    server = serve(f"--model=gain={tmp_path / 'gain.json'}")
    robot = connect(server.address).session("gain", timeout=30)
    assert robot.step([1]) == 2
    server.kill()
    shutil.rmtree(server.data_dir)
    write(3)
    server.start()
    assert robot.step([1]) == 3


def test_a_session_on_its_way_from_a_draining_replica_is_not_lost(replicas, raw):
    a, b = replicas(2, "--drain=60s")
    expected = episode(a, 3)
    raw(a).run(2)
    a.process.send_signal(signal.SIGTERM)
    wait_for("the drain", lambda: a.events("draining"))
    robot = raw(b)
    assert robot.step(2) == Code.UNAVAILABLE
    assert robot.step(2, session="unknown") == Code.NOT_FOUND
    a.stop()
    assert robot.step(2) == expected[2]


def test_a_session_that_is_being_saved_is_not_lost(replicas, database, raw):
    a, b = replicas(2, "--drain=0s")
    robot = raw(a)
    robot.step(0, resets=[True], marks=[1])
    marks = robot.last.marks
    with ThreadPoolExecutor() as pool:
        # It slows the save as very many sessions would.
        blocking = "BEGIN; LOCK reflexd.sessions IN SHARE MODE; SELECT pg_sleep(60)"
        pool.submit(database.sql, replicas.store, blocking, check=False)
        backends = "FROM pg_stat_activity WHERE datname = current_database() AND "

        def waiting_for(event):
            query = f"SELECT pid {backends} wait_event = '{event}'"
            return wait_for(event, lambda: database.sql(replicas.store, query))

        sleeper = waiting_for("PgSleep")
        stopping = pool.submit(a.stop)
        waiting_for("relation")
        robot = raw(b)
        try:
            assert robot.step(1, marks=marks) == Code.UNAVAILABLE
        finally:
            database.sql(replicas.store, f"SELECT pg_cancel_backend({sleeper})")
        stopping.result()
    wait_for("the claim", lambda: robot.step(1, marks=marks) != Code.UNAVAILABLE)
    assert robot.last.outputs[0].values[0] == episode(b, 2)[1]


def test_reset_every_restarts_the_state_through_tokens_and_restarts(serve, connect):
    server = serve(MODEL)
    three = episode(server, 3)
    server.ctl("set", "cart", "reset-every=3")
    assert episode(server, 8) == (three * 3)[:8]
    robot = connect(server.address).session("cart", timeout=30)
    robot.step(MINE)
    robot.reset()  # So that a step's number is not its place in the episode.
    actions, started = [], []
    for i in range(8):
        actions.append(robot.step(MINE)[0])
        started += robot.last.started
        if i == 1:
            server.restart()
        if i == 3:
            server.kill()
            server.start()
    assert actions == (three * 3)[:8]
    assert started == [i % 3 == 0 for i in range(8)]


def test_a_retry_does_not_run_on_another_clients_episode(serve, raw):
    server = serve(MODEL)
    first, second = raw(server), raw(server)
    first.run(4)
    second.close_session()
    second.run(3, THEIRS)
    assert first.step(3) == Code.NOT_FOUND


def test_a_client_that_began_like_its_twin_joins_no_later_episode(serve, raw):
    server = serve(MODEL)
    first, twin = raw(server), raw(server)
    assert twin.run(1) == first.run(1)
    twin.step(1)
    twin.close_session()
    twin.run(1, THEIRS)
    assert first.step(1) == Code.NOT_FOUND
