"""A step whose reply is overdue goes again, on a spare connection."""

import contextlib
import itertools
import socket
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from any_robot import KINDS, episode_on, robot_on
from client_support import observations
from harness import QUADROTOR, wait_for
from reflexd._resending import ResendPolicy
from silent_link import in_background

X = observations(22, 22)


class Balancer:
    """Deals connections to servers in turn. It can stall one, as a lost packet does."""

    def __init__(self, stack, servers):
        self.connections = []  # Of each, the event that lets its bytes through.
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        stack.callback(self._listener.shutdown, socket.SHUT_RDWR)
        in_background(self._accept, itertools.cycle(servers))

    def _accept(self, servers):
        for server in servers:
            near, _ = self._listener.accept()
            host, port = server.address.split(":")
            far = socket.create_connection((host, int(port)))
            self.connections.append(flows := threading.Event())
            flows.set()
            in_background(self._carry, near, far, flows)
            in_background(self._carry, far, near, flows)

    @staticmethod
    def _carry(source, sink, flows):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with source:
            while data := source.recv(1 << 16):
                time.sleep(0.01)  # So that this computer's own stalls matter little.
                flows.wait()
                sink.sendall(data)


def play_through_stalls(kind, servers):
    """Gives the actions, or None if a step missed its deadline."""
    with contextlib.ExitStack() as stack:
        balancer = Balancer(stack, servers)
        robot = stack.enter_context(robot_on(kind, balancer.address))
        actions = [robot.step(x) for x in X[:14]]
        wait_for("the spare connection", lambda: len(balancer.connections) >= 2)
        for flows in balancer.connections[:2]:
            flows.clear()
            stack.callback(flows.set)
            for x in X[len(actions) :][:4]:
                # Too soon for a client to replace the connection.
                actions.append(robot.step(x, timeout=5))
                if str(actions[-1]) == "DEADLINE_EXCEEDED":
                    return None
            flows.set()
    return actions


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stalled_connection_costs_no_step(serve, kind, replicas):
    # A client may resend only so often, and a busy machine's stalls can use that up.
    for _ in range(4):
        servers = [serve(f"--model=m={QUADROTOR}") for _ in range(replicas)]
        if actions := play_through_stalls(kind, servers):
            break
    else:
        pytest.fail("a step missed its deadline in every run")
    assert_array_equal(np.array(actions), episode_on(servers[0], X))
    if replicas == 1:
        assert servers[0].metric('reflexd_steps_total{model="m"}') == len(X)


def resend_all(policy):
    resends = 0
    while policy.can_resend(resends):
        policy.note_resend()
        resends += 1
    return resends


def test_the_delay_follows_round_trips_and_deadlines_but_not_lost_packets():
    policy = ResendPolicy()

    def delay_after(round_trips, timeout=5):
        for seconds in round_trips:
            policy.note_round_trip(seconds)
        return policy.next_time(0, 0, timeout)

    assert delay_after([]) == np.inf
    assert delay_after([0.002] * 50) == pytest.approx(0.007)
    assert delay_after([], timeout=0.01) == pytest.approx(0.0035)
    assert delay_after([], timeout=0.005) == np.inf
    assert delay_after([0.2], timeout=0.01) < 0.004
    assert delay_after([0.001, 0.005] * 25) > 0.009
    assert delay_after([], timeout=0.02) < 0.006
    assert delay_after([0.04] * 50) > 0.04


@pytest.mark.parametrize("helps, most", [(False, 100), (True, 333)])
def test_a_slow_server_gets_few_resends_and_an_overloaded_one_none(helps, most):
    policy, resends = ResendPolicy(), []
    for _ in range(1000):
        resends.append(resend_all(policy))
        policy.note_answer(resends[-1] * helps)
    assert max(resends) == 4 and sum(resends) == pytest.approx(most + 15, abs=2)
    policy = ResendPolicy()
    policy.note_overload()
    assert resend_all(policy) == 0
