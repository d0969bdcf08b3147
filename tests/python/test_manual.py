"""Follows the tutorial and the guides word for word, and builds the manual's site."""

import contextlib
import re
import shutil
import signal
import sys

import numpy as np
import onnx
import pytest

import reflexd
from harness import (
    BIN,
    CARTPOLE,
    PATIENCE,
    ROOT,
    background,
    free_port,
    run,
    tool,
    wait_for,
)
from manual_pages import blocks, commands, shows


def shell(script, env, folder):
    """What a terminal shows of the script, and its exit status."""
    done = run("bash", "-c", f"exec 2>&1\n{script}", env=env, cwd=folder, check=False)
    return done.stdout, done.returncode


class Terminal:
    """A program that a reader starts and leaves running."""

    def __init__(self, stack, script, log, env):
        self.log, self.read = log, 0
        self.process = stack.enter_context(background(["bash", "-c", script], log, env))

    def await_line(self, promised):
        """Waits for such a line, later than the one that was last waited for."""

        def found():
            assert self.process.poll() is None, self.log.read_text()
            for line in self.log.read_text().splitlines(keepends=True)[self.read :]:
                self.read += line.endswith("\n")
                if shows(promised, line):
                    return True
            return False

        wait_for(repr(promised), found)

    def press_ctrl_c(self):
        self.process.send_signal(signal.SIGINT)
        return self.process.wait(PATIENCE)


def test_the_tutorial(tmp_path):
    (_, install), (_, enter), *steps = blocks("docs/tutorial.md")
    # This checkout's programs and this Python stand for what the first block makes.
    assert "./dev build" in install and "build/venv/bin/pip install" in install
    (tmp_path / "build").mkdir()
    (tmp_path / "build/bin").symlink_to(BIN)
    (tmp_path / "build/venv").symlink_to(sys.prefix)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    folder = tmp_path / "build/tutorial"
    # The default ports may be a developer's own server's.
    address = f"127.0.0.1:{free_port()}"
    env = {"REFLEXD_LISTEN": address, "REFLEXD_SERVER": address}
    env |= {"REFLEXD_METRICS_LISTEN": "off"}

    with contextlib.ExitStack() as stack:

        def start(command, log):
            script = f"cd '{tmp_path}'\n{enter}exec {command}"
            return Terminal(stack, script, tmp_path / log, env)

        terminals = {}
        for language, text in steps:
            if language == "python":
                (folder / "robot.py").write_text(text)
            elif language == "text":
                terminals["python robot.py"].await_line(text)
            else:
                assert language == "console"
                for command, promised in commands(text):
                    if command.startswith("reflexctl "):
                        printed, status = shell(enter + command, env, tmp_path)
                        assert status == 0 and shows(promised, printed), printed
                    else:
                        terminals[command] = start(command, f"{len(terminals)}.log")
                        terminals[command].await_line(promised)

        robot = terminals["python robot.py"]
        episodes = robot.log.read_text()
        assert set(episodes.splitlines()) == {
            "version 1: balanced",
            "version 2: the pole fell",
        }
        robot.process.kill()
        assert terminals["reflexd"].press_ctrl_c() == 0
        start("reflexd", "again.log").await_line('{...,"event":"ready",...}\n')
        printed, _ = shell(enter + "reflexctl versions cartpole", env, tmp_path)
        assert shows("...\n1 active ...\n2 revoked ...\n", printed), printed

    onnx.checker.check_model(folder / "cartpole.onnx", full_check=True)


@pytest.mark.parametrize(
    "page", ["serving", "guards", "lifecycle", "normalization", "training", "exports"]
)
def test_a_guides_commands_print_what_it_shows(page, serve, tmp_path):
    server = serve("--model", f"cartpole={CARTPOLE}")
    env = {"REFLEXD_SERVER": server.address, "PATH": f"{BIN}:/usr/bin:/bin"}
    # The files that the guides take their reader to have.
    shutil.copy(CARTPOLE, tmp_path / "new.json")
    run(
        *(BIN / "reflexctl", "convert", CARTPOLE, "--format=onnx", "-o", "policy.onnx"),
        cwd=tmp_path,
    )
    seen = np.random.default_rng(0).normal([0.3, 0], [1, 0.25], size=(64, 32, 2))
    np.savez(tmp_path / "today.npz", observation=seen)

    shown = [text for kind, text in blocks(f"docs/{page}.md") if kind == "console"]
    assert shown
    with reflexd.Client(server.address) as client:
        gentler = client.evaluate("cartpole", seen / 10) / 2
        np.savez(tmp_path / "demos.npz", observation=seen / 10, force=gentler)
        robots = client.vector_session("cartpole", 32, partial=page == "guards")
        for command, promised in commands("".join(shown)):
            for observations in seen:  # Robots run meanwhile.
                robots.step(observations)
            printed, _ = shell(command, env, tmp_path)
            assert shows(promised, printed, tolerance=None), f"$ {command}\n{printed}"


def test_output_that_differs_from_the_page_is_noticed():
    promised = "version 1 ...\nforce: 1.6578\n"
    assert shows(promised, "version 1 (active)\nforce: 1.65781\n")
    assert not shows(promised, "version 2 (active)\nforce: 1.6578\n")
    assert not shows(promised, "version 1 (active)\nforce: 1.629\n")
    assert not shows(promised, "version 1 (active)\nforce: 1.6578\nan error\n")


def test_the_reference_has_every_flag_and_command():
    # Versions of CLI11 indent flags and spell headings differently.
    listed = run(BIN / "reflexd", "--help").stdout
    flags = re.findall(r"^ {2,10}(--[\w-]+)", listed, re.M)
    page = (ROOT / "docs/server.md").read_text()
    assert {flag for flag in flags if f"`{flag}" not in page} == {"--version"}

    listed = run(BIN / "reflexctl", "--help").stdout.lower().split("subcommands:")[1]
    page = (ROOT / "docs/reflexctl.md").read_text()
    names = re.findall(r"^  (\w+)", listed, re.M)
    assert names and [name for name in names if f"`{name}" not in page] == []


@pytest.mark.parametrize(
    ("link", "builds"),
    [
        ("../code.h", True),
        ("../CHANGELOG.md#title", True),
        ("../gone.h", False),
        ("gone.md", False),
        ("../CHANGELOG.md#gone", False),
    ],
)
def test_a_broken_link_fails_the_site(link, builds, tmp_path):
    settings = (ROOT / "mkdocs.yml").read_text().split("\nnav:")[0]
    (tmp_path / "mkdocs.yml").write_text(settings)
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/index.md").write_text(f"# Start\n\n[A link]({link})\n")
    for name in "CHANGELOG.md", "CONTRIBUTING.md", "code.h":
        (tmp_path / name).write_text("# Title\n")

    done = run(tool("mkdocs"), "build", cwd=tmp_path, check=False)
    assert (done.returncode == 0) == builds, done.stderr
    assert builds or "gone" in done.stderr
