"""The Python client, installed in the ways that users install it."""

import shutil
import sys
import tomllib
import zipfile

import pytest

from harness import CARTPOLE, ROOT, run, tool

PROJECT = ROOT / "client/python"
ALONE = ("--no-deps", "--no-build-isolation", "--no-cache-dir")
PROGRAM = """
import reflexd
with reflexd.Client() as client:
    session = client.session("cart", timeout=60)
    print(reflexd.__file__, session.step([0, 0.05]).shape, session.uses_shared_memory)
"""


@pytest.fixture(scope="module")
def server(serve_module, unix_socket):
    local = "--listen=off", f"--unix-socket={unix_socket}"
    return serve_module("--model", f"cart={CARTPOLE}", *local)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    """Runs a module with the build's requirements, which pip would fetch each time."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    site = tmp_path_factory.mktemp("builder")
    install = ("pip", "install", "--no-compile", "--target", site)
    requires = project["build-system"]["requires"]
    result = run(sys.executable, "-m", *install, *requires, check=False, timeout=500)
    if "(from versions: none)" in result.stderr:
        pytest.skip("no package index has what building the client needs")
    assert result.returncode == 0, result.stderr
    env = {"PYTHONPATH": str(site), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    return lambda *command: run(sys.executable, "-m", *command, env=env, cwd=PROJECT)


def check_install(builder, source, site, server, is_compiled=True):
    builder("pip", "install", *ALONE, "--target", site, source)
    env = {"PYTHONPATH": str(site), "REFLEXD_SERVER": server.address}
    printed = run(sys.executable, "-c", PROGRAM, env=env, cwd=site.parent).stdout
    assert printed == f"{site}/reflexd/__init__.py (1,) {is_compiled}\n"
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "reflexd"}
    programs = {path.name for path in (site / "bin").iterdir()}
    assert programs == {"reflexd-convert", "reflexd-ros2"}
    launch_file = run(site / "bin/reflexd-ros2", "--launch-file", env=env).stdout
    assert launch_file == f"{site}/reflexd/ros2/policy_launch.py\n"
    assert (site / "reflexd/ros2/policy_launch.py").exists()


@pytest.mark.parametrize(
    "compiler, tag", [("cc", "cp310-abi3-linux_*"), ("no-such-cc", "py3-none-any")]
)
def test_a_wheel_built_from_the_sdist(
    builder, server, tmp_path, monkeypatch, compiler, tag
):
    monkeypatch.setenv("CC", compiler)
    builder("hatchling", "build", "--target", "sdist", "--directory", tmp_path)
    (sdist,) = tmp_path.glob("*.tar.gz")
    builder("pip", "wheel", *ALONE, "--wheel-dir", tmp_path, sdist)
    (wheel,) = tmp_path.glob(f"*-{tag}.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"reflexd/py.typed", "reflexd/v1/inference_pb2.pyi"} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    check_install(builder, wheel, tmp_path / "site", server, compiler == "cc")


def git_url(copy):
    """Commits the client as it now is to a new repository, and gives pip's URL."""
    git = tool("git")
    for folder in ("client/python", "proto"):
        shutil.copytree(ROOT / folder, copy / folder)
    for file in (".gitignore", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(git, *identity, *command, cwd=copy)
    return f"git+{copy.as_uri()}#subdirectory=client/python"


def test_a_git_url(builder, server, tmp_path):
    url = git_url(tmp_path / "repository")
    check_install(builder, url, tmp_path / "site", server)
