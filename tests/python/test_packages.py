"""The archive and the wheels, as users get them. `./dev test portable` makes them."""

import os
import re
import shutil
import sys
import tarfile

import pytest

import harness
from harness import BIN, CARTPOLE, ROOT, corpus, run, tool
from test_client_package import git_url

ENVIRONMENT = ROOT / ".tools/portable"
GLIBC_2_28 = ENVIRONMENT / "x86_64-conda-linux-gnu/sysroot/lib64"
SERVE_RAPTOR = """
import json, sys, numpy as np, reflexd
case = json.load(open(f"{sys.argv[1]}/case.json"))
inputs, outputs = (
    np.reshape(port["data"], port["shape"])
    for side in ("inputs", "outputs") for port in case[side].values()
)
with reflexd.serve(models={"raptor": f"{sys.argv[1]}/model.h5"}) as client:
    robots = client.vector_session("raptor", 2, timeout=60)
    actions = [robots.step(observations) for observations in inputs]
np.testing.assert_allclose(actions, outputs, atol=case["atol"])
print(reflexd.__file__, len(actions))
"""

pytestmark = pytest.mark.skipif(
    BIN.parent.name != "build-portable", reason="these are for the portable build"
)


def made(pattern):
    return max((ROOT / "build").glob(pattern), key=os.path.getmtime)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    with tarfile.open(made("reflexd-*.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    (top,) = folder.iterdir()
    return top.rename(folder / "with space")


@pytest.mark.parametrize("client", ["wheel", "git"])
def test_an_empty_environment_serves_raptor(client, tmp_path):
    source = made("reflexd-*.whl") if client == "wheel" else git_url(tmp_path / "git")
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    install = (venv / "bin/pip", "install", "--no-compile")
    run(*install, source, made("reflexd_server-*.whl"), timeout=500)
    python, raptor = venv / "bin/python", corpus("rltools/raptor")
    printed = run(python, "-I", "-c", SERVE_RAPTOR, raptor, cwd=tmp_path).stdout
    assert printed.startswith(str(venv)) and printed.endswith(" 500\n")
    assert "gru" in run(venv / "bin/reflexctl", "inspect", raptor / "model.h5").stdout
    assert run(venv / "bin/reflexd", "--version").stdout.startswith("reflexd ")


def test_auditwheel_confirms_the_tag():
    wheel = made("reflexd_server-*-py3-none-manylinux_2_28_x86_64.whl")
    report = " ".join(
        run(tool("auditwheel"), "show", wheel, timeout=500).stdout.split()
    )
    minor = re.search(r'following platform tag: "manylinux_2_(\d+)_x86_64"', report)
    assert minor and int(minor[1]) <= 28, report


def test_the_archive_needs_nothing_but_glibc_2_28(
    unpacked, tmp_path, serve, monkeypatch
):
    if os.geteuid() != 0 or run("unshare", "--mount", "true", check=False).returncode:
        pytest.skip("this needs root, for a root directory of its own")
    root = tmp_path / "root"
    shutil.copytree(unpacked, root / "reflexd")
    for folder in ("lib64", "proc", "dev"):
        (root / folder).mkdir()
    for name in ("ld-linux-x86-64", "libc", "libdl", "libm", "libpthread", "libresolv"):
        shutil.copy(max(GLIBC_2_28.glob(f"{name}.so.?")), root / "lib64")
    shutil.copy(GLIBC_2_28 / "librt.so.1", root / "lib64")
    assert "version 2.28" in run("chroot", root, "/lib64/libc.so.6").stdout
    enter = (
        f"mount --bind /proc {root}/proc && mount --rbind /dev {root}/dev && "
        f'exec chroot {root} "$@"'
    )
    for name in ("reflexd", "reflexctl"):
        (tmp_path / name).write_text(
            f"#!/bin/sh\nexec unshare --mount sh -c '{enter}' sh "
            f'/reflexd/bin/{name} "$@"\n'
        )
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(harness, "BIN", tmp_path)

    # The server reads HDF5 in a process of its own, and UTF-16 takes iconv.
    shutil.copy(corpus("rltools/raptor/model.h5"), root)
    shutil.copy(CARTPOLE, root)
    (root / "samples.csv").write_text("0,0.01\n0.01,0\n", encoding="utf-16")
    server = serve("--data-dir=/data", "--model=raptor=/model.h5")
    server.ctl("step", "raptor", "--reset", ",".join(["0.1"] * 22))
    server.ctl("upload", "cart", "/policy.json")
    server.ctl("normalization", "update", "cart", "/samples.csv", "--prior-count=1000")
    assert "raptor" in server.restart().ctl("models").stdout


def test_no_library_reads_from_where_it_was_built(unpacked):
    for library in (unpacked / "lib").glob("*.so.*"):
        assert bytes(ENVIRONMENT) not in library.read_bytes(), library
    for program in (unpacked / "bin").iterdir():
        # ROS and conda set this, to libraries of the same names.
        loaded = run("ldd", program, env={"LD_LIBRARY_PATH": f"{ENVIRONMENT}/lib"})
        assert f"{unpacked}/bin/../lib/libgrpc" in loaded.stdout
        assert str(ENVIRONMENT) not in loaded.stdout


def test_bundled_libraries_keep_their_licences(unpacked):
    documents = unpacked / "share/doc/reflexd"
    listed = re.findall(
        r"^(\S+) \S+ \S+: (.+)", (documents / "NOTICE").read_text(), re.M
    )
    assert {"libgrpc", "hdf5", "openssl", "libstdcxx"} <= dict(listed).keys()
    for name, licence in listed:
        assert name == "libsqlite" or any((documents / "licenses" / name).iterdir())
        assert not licence.startswith("GPL") or "GCC-exception" in licence


def test_the_websocket_module_fits_the_packaged_server(unpacked, serve, monkeypatch):
    monkeypatch.setattr(harness, "BIN", unpacked / "bin")
    address = serve("--websocket-listen=127.0.0.1:0").ready["websocket_listen"]
    assert harness.http_status(f"http://{address}/healthz") == (200, "OK\n")


def test_the_cuda_module_fits_the_packaged_server(unpacked):
    if not (unpacked / "lib/libreflexd_cuda.so").exists():
        pytest.skip("this build has no CUDA backend")
    flags = ("--listen=127.0.0.1:0", "--metrics-listen=off", "--data-dir=none")
    result = run(
        unpacked / "bin/reflexd",
        *(*flags, "--device=cuda", f"--model=a={CARTPOLE}", "--model=b=missing"),
        env={"LD_DEBUG": "files"},
        check=False,
    )
    assert f"calling init: {unpacked}/lib/libreflexd_cuda.so" in result.stderr
    assert result.returncode == 1 and "as the CUDA backend" not in result.stderr
