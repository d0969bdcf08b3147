"""reflexctl top shows what the robots are doing."""

import contextlib
import itertools
import json
import os
import pty
import re
import select
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import reflexd
from harness import PATIENCE, program, wait_for
from reflexd import v1
from small_policies import policy, standardize


@pytest.fixture(scope="module")
def server(serve_module):
    """One robot steps all the time, with every other request refused."""
    server = serve_module()
    model = json.loads(policy())
    model["layers"].insert(0, standardize([0, 0, 0], [2, 2, 2]))
    stop = threading.Event()

    def run():
        robot = client.session("m", "busy\x1b", timeout=PATIENCE)
        with robot, server.inference() as stub:
            for step in itertools.count():
                if stop.wait(0.01):
                    break
                robot.step([0, 6, 0])
                robot.report(1.5, truncated=step % 4 == 3)
                with contextlib.suppress(grpc.RpcError):
                    stub.EvaluateStep(v1.EvaluateStepRequest(model="absent"))

    with reflexd.Client(server.address, resend=False) as client:
        client.models.upload("m", json.dumps(model).encode())
        client.models.upload("unused", policy())
        client.models.update("m", action_max=1)
        silent = client.session("m", "007", timeout=PATIENCE)
        silent.step([0, 6, 0])
        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield server
        finally:
            stop.set()
            thread.join()


def top(server, *arguments):
    return server.ctl("top", "--interval=200ms", "--timeout=60s", *arguments).stdout


def test_the_figures_are_those_of_the_fleet(server):
    def lively():
        figures = json.loads(top(server, "--json"))
        model, robots = figures["models"][0], figures["robots"]
        (version,) = model["versions"]
        has_all = (
            figures["refusals_per_second"]
            and figures["latency_p50_seconds"]
            and model["clamped_per_second"]
            and robots[-1]["steps_per_second"]
            and version["drift"]
            and version["outcomes"]
            and version["outcomes"]["episodes"]
        )
        return has_all and figures

    before = server.metric('reflexd_steps_total{model="m"}')
    figures = wait_for("a picture in which the robot has stepped", lively)
    steps = server.metric('reflexd_steps_total{model="m"}') - before
    model, unused = figures["models"]
    assert (model["model"], model["sessions"]) == ("m", 2)
    counted = model["steps_per_second"] * figures["seconds"]
    assert counted == pytest.approx(round(counted)) and round(counted) <= steps
    assert (unused["sessions"], unused["steps_per_second"]) == (0, 0)
    assert list(figures["refusals_per_second"]) == ["NOT_FOUND"]

    (version,) = model["versions"]
    assert (version["state"], version["drift"]) == ("active", pytest.approx(6 / 2))
    outcomes = version["outcomes"]
    assert np.allclose([outcomes["mean_return"], outcomes["mean_length"]], [6, 4])
    silent, busy = figures["robots"]
    assert (silent["session"], silent["steps_per_second"]) == ("007", 0)
    assert busy["session"] == "busy\x1b"


def test_the_requests_of_openpi_count(serve):
    from openpi_support import ask, raw, url  # Without its client, this skips.

    server = serve("--websocket-listen=127.0.0.1:0")
    with reflexd.Client(server.address) as client:
        client.models.upload("m", policy())
    with raw(url(server, "m")) as socket, ThreadPoolExecutor(1) as pool:

        def lively():
            picture = pool.submit(top, server, "--json")
            while not picture.done():
                assert "actions" in ask(socket, {"input": np.ones(3)})
            return json.loads(picture.result())["requests_per_second"]

        wait_for("a picture with the robot's requests", lively)


def test_the_metrics_of_the_api_are_those_of_a_scrape(server):
    def scraped():
        return set(re.findall(r"^# TYPE (\w+)", server.metrics(), re.M))

    before = scraped()  # The robot may add some meanwhile.
    with reflexd.Client(server.address) as client:
        found = client.models.metrics("reflexd_active_version", "reflexd_batch_rows")
        everything = {metric.name for metric in client.models.metrics()}
    rows, version = sorted(
        (metric for metric in found if metric.labels["model"] == "m"),
        key=lambda metric: metric.name,
        reverse=True,
    )
    assert len(found) == 4 and version.value == 1
    assert rows.bounds[0] == 1 and len(rows.counts) == len(rows.bounds) + 1
    assert rows.counts[0] == sum(rows.counts) > 0
    assert before <= everything <= scraped()


def test_a_pipe_gets_plain_tables(server):
    wait_for("the robot", lambda: "busy" in server.ctl("sessions", "m").stdout)
    printed = top(server, "m")
    assert printed.count("requests/s") == 1
    assert "busy\\x1b" in printed and "\x1b" not in printed and "unused" not in printed
    assert "and 1 more" in top(server, "m", "--robots=1")
    assert len([json.loads(s) for s in top(server, "--json", "-n2").splitlines()]) == 2


@pytest.mark.parametrize(
    ("argument", "cause"),
    [("absent", "no model"), ("--interval=0", "100ms"), ("--robots=-1", "0 or more")],
)
def test_mistakes_are_named(server, argument, cause):
    result = server.ctl("top", argument, check=False)
    assert result.returncode != 0 and cause in result.stderr


def test_a_terminal_is_redrawn_and_outlasts_a_restart(serve):
    server = serve("--drain=0s")
    ours, theirs = pty.openpty()
    command = [program("reflexctl"), "--server", server.address, "--timeout=60s"]
    process = subprocess.Popen([*command, "top", "--interval=100ms"], stdout=theirs)

    def await_text(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 4096)

    try:
        await_text(b"\x1b[1A\x1b[J")
        server.stop()
        await_text(b"UNAVAILABLE")
        server.start()
        with reflexd.Client(server.address) as client:
            client.models.upload("newcomer", policy())
        await_text(b"newcomer")
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
