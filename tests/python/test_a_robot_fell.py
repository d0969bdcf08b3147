"""Follows the guide "A robot fell", with carts of which one really falls."""

import math
import re
import sys

import reflexd
from harness import BIN, CARTPOLE, PATIENCE, run
from manual_pages import blocks, commands, shows

PAGE = "docs/a-robot-fell.md"


def run_episode(policy):
    """The tutorial's cart. Returns whether its pole stayed up."""
    position, velocity, angle, spin = 0.0, 0.0, 0.1, 0.0
    for step in range(100):
        (force,) = policy.step([position, angle])
        sin, cos = math.sin(angle), math.cos(angle)
        push = (force + 0.05 * spin**2 * sin) / 1.1
        tipping = (9.81 * sin - cos * push) / (2 / 3 - cos**2 / 22)
        velocity += 0.02 * (push - tipping * cos / 22)
        spin += 0.02 * tipping
        position += 0.02 * velocity
        angle += 0.02 * spin
        fell = abs(angle) > 0.8
        policy.report(not fell, terminated=fell, truncated=step == 99)
        if fell:
            return False
    return True


def timeless(text):
    """Without times of day, latencies, and where the clock puts a plot's marks."""
    return re.sub(r"(?m)\d\d:\d\d:[\d.]+|[\d.]+ (us|ms|s)\b|(?<=\|)[ *]+$", "", text)


def test_the_guides_commands_print_what_it_shows(serve, tmp_path):
    server = serve("--drain=0s", "--model", f"cartpole={CARTPOLE}")
    env = {"REFLEXD_SERVER": server.address, "PATH": f"{BIN}:/usr/bin:/bin"}

    def follow(language, text):
        if language == "python":
            printed = run(sys.executable, "-c", text, env=env).stdout
            angle, force, old = (float(s.split()[-1]) for s in printed.splitlines())
            assert angle > 0.7 and abs(force) < 1 < old
            return
        for command, promised in commands(text):
            printed = run("bash", "-c", f"{command} 2>&1", env=env, cwd=tmp_path).stdout
            print(f"$ {command}\n{printed}")  # Shown on a failure.
            assert shows(timeless(promised), timeless(printed), tolerance=None)

    before, *after = blocks(PAGE)
    follow(*before)
    with reflexd.Client(server.address) as client:
        client.models.upload(
            "cartpole", CARTPOLE.with_name("untrained.json"), hold=True
        )
        server.ctl("canary", "cartpole", 2, "--sessions", "cart-7")
        for name in "cart-1", "cart-2", "cart-7":
            with client.session("cartpole", name, timeout=PATIENCE) as policy:
                assert run_episode(policy) == (name != "cart-7")
        client.models.compare("cartpole")  # Unlike top, it waits for every report.
    for block in after:
        follow(*block)
