"""Every shipped client follows tests/data/client_rules.json, and is never late."""

import asyncio
import contextlib
import json
import math
import signal
import struct
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import reflexd
from any_robot import KINDS, robot_on
from harness import PATIENCE, ROOT, wait_for
from reflexd import v1

CASES = json.loads((ROOT / "tests/data/client_rules.json").read_text())["cases"]
Code = grpc.StatusCode


class ScriptedServer:
    """Answers each step as `answers` says, and describes it in `requests`."""

    def __init__(self):
        self.answers = deque()
        self.requests = []
        self.has_request = threading.Event()
        self.may_answer = threading.Event()
        self._gave_marks = False
        self._server = grpc.server(ThreadPoolExecutor(8), handlers=[self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self.may_answer.set()
        self._server.stop(None).wait()

    def service(self, details):
        if not details.method.endswith("/StreamSteps"):
            return None
        return grpc.stream_stream_rpc_method_handler(
            self._steps,
            v1.EvaluateStepRequest.FromString,
            v1.EvaluateStepResponse.SerializeToString,
        )

    def _steps(self, requests, context):
        for request in requests:
            answer = self.answers.popleft() if self.answers else "refused"
            self.requests.append([request.steps[0], self._origin(request), answer])
            self.has_request.set()
            if answer == "breaks":
                context.abort(Code.UNAVAILABLE, "as scripted")
            if answer == "silent":
                self.may_answer.wait(PATIENCE)
            yield self._reply(request, answer)

    def _origin(self, request):
        (mark,) = request.marks
        if any(request.resets):
            return "reset" if mark and not any(request.states) else "a bad reset"
        if not any(request.states):
            return f"mark {mark - 1000}"
        if request.states[0].startswith(b"RXL\x01"):
            steps, size, first, last = struct.unpack_from("<4I", request.states[0], 4)
            token, log = (
                int(request.states[0][20:][:size]),
                request.states[0][20 + size :],
            )
            fits = (first, last, log) == (1000 + token, mark, bytes(4 * steps))
            return f"token {token} and {steps} logged" if fits else "a bad log"
        token = int(request.states[0])
        fits = mark == 1000 + token or not self._gave_marks
        return f"token {token}" if fits else "a token with another's mark"

    def _reply(self, request, answer):
        number = request.steps[0]
        reply = v1.EvaluateStepResponse(
            outputs=[v1.Tensor(name="y", shape=[1, 1], values=[number])],
            steps=[number],
            versions=[1],
            revisions=[0],
            started=[any(request.resets)],
            states=[b"%d" % number],
        )
        if answer == "no marks":
            return reply
        if answer == "no token":
            reply.ClearField("states")
        elif answer == "due":
            reply.due_states.CopyFrom(
                v1.DueStates(rows=[0], states=[reply.states.pop()])
            )
        elif answer == "overloaded":
            error = v1.StepError(code=Code.RESOURCE_EXHAUSTED.value[0])
            error.retry_after.seconds = 5
            return v1.EvaluateStepResponse(error=error)
        if answer in ("ok", "silent", "no token", "due"):
            self._gave_marks = True
            reply.marks.append(1000 + number)
            return reply
        code = {"lost": Code.NOT_FOUND, "stopping": Code.UNAVAILABLE}.get(
            answer, Code.FAILED_PRECONDITION
        )
        error = v1.StepError(code=code.value[0], message="as scripted", row=0)
        if answer.startswith("expects"):
            error.expected_step = int(answer.split()[1])
        if request.partial and answer != "stopping":
            reply.row_errors.append(error)
            return reply
        return v1.EvaluateStepResponse(error=error)


@pytest.fixture
def server():
    with contextlib.closing(ScriptedServer()) as scripted:
        yield scripted


def check_calls(server, robot, calls):
    """Returns False if the machine stalled so that the script no longer applies."""
    stalled_at = math.inf
    for call in calls:
        if call == "reset":
            robot.reset()
            continue
        server.requests.clear()
        server.answers.extend(answer for *_, answer in call)
        number, _, last_answer = call[-1]
        is_silent, began = last_answer == "silent", time.monotonic()
        got = robot.step([0], 0.6 if is_silent else PATIENCE)
        if time.monotonic() > stalled_at or (is_silent and not server.requests):
            return False
        # A second after a miss, a client may send the next step on a new stream.
        stalled_at = began + 1.5 if is_silent else math.inf
        if is_silent:
            server.may_answer.set()
        assert server.requests == call
        assert got == {
            "silent": "DEADLINE_EXCEEDED",
            "lost": "NOT_FOUND",
            "refused": "FAILED_PRECONDITION",
        }.get(last_answer, number)
    return True


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", CASES)
def test_a_client_follows_the_rules(kind, case):
    def check():
        with (
            contextlib.closing(ScriptedServer()) as server,
            robot_on(kind, server.address) as robot,
        ):
            return check_calls(server, robot, CASES[case])

    wait_for("a run in which the machine does not stall", check)


@pytest.mark.parametrize("kind", KINDS)
def test_a_client_holds_back_for_as_long_as_an_overloaded_server_asks(server, kind):
    server.answers.extend(["overloaded"])
    with robot_on(kind, server.address) as robot:
        assert [robot.step([0]) for _ in range(3)] == ["RESOURCE_EXHAUSTED"] * 3
    assert len(server.requests) == 1


def test_a_reply_that_waited_for_a_stalled_event_loop_is_not_returned(server):
    async def stall():
        await asyncio.to_thread(server.has_request.wait, PATIENCE)
        server.may_answer.set()
        time.sleep(0.1)  # For the reply to arrive,
        for _ in range(3):
            await asyncio.sleep(0)  # and to get part of the way to the step.
        time.sleep(1)

    async def main():
        async with reflexd.AsyncClient(server.address) as client:
            session = client.session("m", "r")
            await session.step([0])
            server.has_request.clear()
            stalling = asyncio.create_task(stall())
            began = time.monotonic()
            with contextlib.suppress(reflexd.DeadlineExceededError):
                await session.step([0], timeout=1)
                assert time.monotonic() - began < 1.05
            await stalling

    server.answers.extend(["ok", "silent"])
    asyncio.run(main())


def test_a_reply_that_waited_for_a_stalled_thread_is_not_returned(server):
    def stall(*_):
        server.may_answer.set()
        time.sleep(1.1)

    def interrupt(thread):
        server.has_request.wait(PATIENCE)
        signal.pthread_kill(thread, signal.SIGUSR1)

    server.answers.extend(["ok", "silent", "ok"])
    with reflexd.Client(server.address) as client, ThreadPoolExecutor() as pool:
        session = client.session("m", "r")
        session.step([0])
        server.has_request.clear()
        usual = signal.signal(signal.SIGUSR1, stall)
        interrupting = pool.submit(interrupt, threading.get_ident())
        try:
            with pytest.raises(reflexd.DeadlineExceededError):
                session.step([0], timeout=1)
        finally:
            interrupting.result()  # A signal without its handler would end pytest.
            signal.signal(signal.SIGUSR1, usual)
        session.step([0])
    assert server.requests[-1][:2] == [2, "token 0"]


def test_a_reply_that_waited_for_a_stopped_cpp_robot_is_not_returned(server):
    # If the server stalls after the miss, the last step comes again on a new stream.
    server.answers.extend(["ok", "silent", *["ok"] * 5])
    with robot_on("cpp", server.address) as robot:
        assert robot.step([0]) == 0
        server.has_request.clear()
        robot.send([0], 1)
        server.has_request.wait(PATIENCE)
        robot.process.send_signal(signal.SIGSTOP)
        server.may_answer.set()
        time.sleep(1.1)
        robot.process.send_signal(signal.SIGCONT)
        assert robot.receive() == "DEADLINE_EXCEEDED"
        assert robot.step([0]) == 2
    assert server.requests[-1][:2] == [2, "token 0"]
