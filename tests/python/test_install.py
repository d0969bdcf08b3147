"""`cmake --install`, the Debian package, the systemd unit and the C++ example."""

import json
import re
import signal
import subprocess

import pytest

import harness
from harness import BIN, CARTPOLE, ROOT, program, run, tool, wait_for

BUILD = BIN.parent


@pytest.fixture(scope="module")
def build():
    if not (BUILD / "CPackConfig.cmake").exists():
        pytest.skip(f"{BUILD} is not a build folder")
    if BUILD.name == "build-portable":
        pytest.skip("the portable build is installed from its archive or its wheel")
    if re.search(
        r"^REFLEXD_SANITIZE:\w+=.", (BUILD / "CMakeCache.txt").read_text(), re.M
    ):
        pytest.skip("a sanitizer's build is not for installing")
    return BUILD


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """An installation that has been moved, as unpacking an archive does."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "with space")


@pytest.fixture(scope="module")
def package(build, tmp_path_factory):
    tool("dpkg-shlibdeps")
    folder = tmp_path_factory.mktemp("package")
    run("cpack", "--config", build / "CPackConfig.cmake", "-B", folder)
    (deb,) = folder.glob("reflexd_*.deb")
    return deb


def test_the_package_holds_working_programs(
    package, prefix, tmp_path, serve, monkeypatch
):
    depends = run("dpkg-deb", "--field", package, "Depends").stdout
    assert "libgrpc++" in depends and "libhdf5" in depends
    assert not re.search("cuda|cublas|cudnn|nvidia", depends)
    run("dpkg-deb", "--extract", package, tmp_path)
    usr = tmp_path / "usr"

    def files(root):
        return {path.relative_to(root) for path in root.rglob("*")}

    assert files(usr) == files(prefix)
    monkeypatch.chdir(tmp_path)
    for root in usr, prefix:
        monkeypatch.setattr(harness, "BIN", root / "bin")
        server = serve("--websocket-listen=127.0.0.1:0")  # It needs its module.
        server.ctl("upload", "cartpole", CARTPOLE)
        assert "force: " in server.ctl("step", "cartpole", "--reset", "0,0.05").stdout
        for binary in [*root.glob("bin/*"), *root.glob("lib/*.so")]:
            assert "PATH)" not in run("readelf", "--dynamic", binary).stdout


def test_the_installed_server_finds_its_cuda_module(prefix, serve, monkeypatch):
    module = prefix / "lib/libreflexd_cuda.so"
    if not (BUILD / "lib" / module.name).exists():
        pytest.skip("this build has no CUDA backend")
    # The loader tells what it opens, with or without a GPU.
    result = run(
        prefix / "bin/reflexd",
        *("--device=cuda", "--listen=127.0.0.1:0", "--metrics-listen=off"),
        *("--data-dir=none", f"--model=a={CARTPOLE}", f"--model=b={prefix}/missing"),
        env={"LD_DEBUG": "files"},
        check=False,
    )
    assert f"calling init: {module}" in result.stderr


def test_the_unit_is_valid_and_its_settings_work(prefix, tmp_path, serve):
    unit = (prefix / "lib/systemd/system/reflexd.service").read_text()
    copy = tmp_path / "reflexd.service"
    copy.write_text(
        unit.replace("ExecStart=reflexd", f"ExecStart={program('reflexd')}")
    )
    # An unknown key is only a warning.
    assert "reflexd.service" not in run(tool("systemd-analyze"), "verify", copy).stderr

    (tmp_path / "reflexd").mkdir()
    settings = re.findall(r"^Environment=(\w+)=(.*)", unit, re.M)
    serve(
        env={name: re.sub("%[SCt]", str(tmp_path), value) for name, value in settings}
    )
    harness.reflexctl("models", "--server", f"unix:{tmp_path}/reflexd/reflexd.sock")

    flags = run(program("reflexd"), "--help").stdout
    examples = (prefix / "share/reflexd/reflexd.env").read_text()
    for name in re.findall(r"REFLEXD_(\w+)=", unit + examples):
        assert f"--{name.lower().replace('_', '-')} " in flags


def test_the_client_is_configured_without_the_servers_libraries(build, tmp_path):
    # Asking pkg-config about gRPC again would take half a minute.
    known = (build / "CMakeCache.txt").read_text()
    known = re.findall(r"^(?:grpc_|__pkg_config_\w+_grpc:).*", known, re.M)
    options = [f"-D{entry}" for entry in ["REFLEXD_CLIENT_ONLY=ON", *known]]
    run("cmake", "-S", ROOT, "-B", tmp_path, "-GNinja", *options)
    cache = (tmp_path / "CMakeCache.txt").read_text()
    found = [line for line in cache.splitlines() if re.match(r"\w+:", line)]
    assert any(line.startswith("GRPC_CPP_PLUGIN") for line in found)
    unwanted = "cuda|hdf5|hwy|onnx|sqlite|gtest|prometheus"
    assert not [line for line in found if re.match(rf"(?i)\w*({unwanted})", line)]


def test_the_control_loop_outlives_its_server(prefix, tmp_path, serve):
    source, built = ROOT / "examples/control_loop", tmp_path / "build"
    run("cmake", "-S", source, "-B", built, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", built)
    headers = run("ninja", "-C", built, "-t", "deps").stdout
    assert "reflexd/session.h" in headers
    assert not re.search("/grpc|/protobuf", headers)
    assert not re.search("hdf5|cuda", run("ldd", built / "control_loop").stdout)

    server = serve("--model", f"cartpole={CARTPOLE}")
    server.kill()
    output = tmp_path / "output"
    with output.open("w") as file:
        loop = subprocess.Popen(
            [built / "control_loop"],
            stdout=file,
            env={"REFLEXD_SERVER": server.address},
        )

    def leads_to(event, controller):
        event()
        wait_for(
            controller,
            lambda: (
                re.findall(r": (policy|fallback) ?.*\n", output.read_text())[-1:]
                == [controller]
            ),
        )

    try:
        leads_to(lambda: None, "fallback")
        leads_to(server.start, "policy")
        leads_to(lambda: server.process.send_signal(signal.SIGSTOP), "fallback")
        leads_to(lambda: server.process.send_signal(signal.SIGCONT), "policy")
        leads_to(server.kill, "fallback")
        leads_to(server.start, "policy")
        loop.send_signal(signal.SIGINT)
        assert loop.wait(harness.PATIENCE) == 0, output.read_text()
    finally:
        loop.kill()
        loop.wait()
    assert "The pole is up" in output.read_text()


def test_the_images_health_check_passes_until_the_server_drains(serve, tmp_path):
    check = re.findall(r"^ +CMD (\[.*\])", (ROOT / "Dockerfile").read_text(), re.M)
    (name, *arguments) = json.loads(check[-1])
    (tmp_path / "tokens").write_text(f"admin operator {'secret' * 6}\n")
    server = serve(
        "--health-listen=127.0.0.1:0", "--drain=10m", f"--tokens={tmp_path}/tokens"
    )
    address = server.ready["health_listen"]
    command = [
        program(name),
        *(a.replace("127.0.0.1:50052", address) for a in arguments),
    ]
    assert run(*command).stdout == "ready\n"
    server.process.terminate()
    wait_for("the drain", lambda: server.events("draining"))
    refused = run(*command, check=False)
    assert refused.returncode == 1 and "draining" in refused.stderr
