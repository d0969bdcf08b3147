"""The data directory is private, and a full disk can be mended from within."""

import contextlib
import json
import os
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

import reflexd
from harness import CARTPOLE, PATIENCE, Server, tool
from reflexd import v1

EPISODE = np.full((3, 1, 2), 0.05, np.float32)


def modes(folder):
    paths = [folder, *folder.iterdir()]
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in paths}


def test_only_its_user_can_read_the_directory(serve):
    server = serve(f"--model=cart={CARTPOLE}")
    private = {name: 0o600 for name in modes(server.data_dir)} | {"data": 0o700}
    assert "reflexd.db-wal" in private
    assert modes(server.data_dir) == private

    server.kill()
    for path in server.data_dir, *server.data_dir.iterdir():
        path.chmod(0o755 if path.is_dir() else 0o644)
    server.start()
    assert modes(server.data_dir) == private


def test_a_directory_with_other_uses_stays_open(serve, tmp_path):
    (tmp_path / "notes").touch(0o640)
    tmp_path.chmod(0o755)
    serve("--data-dir", tmp_path)
    found = modes(tmp_path)
    assert (found.pop(tmp_path.name), found.pop("notes")) == (0o755, 0o640)
    assert set(found.values()) == {0o600}


class SmallDiskServer(Server):
    """A server whose data directory is on 8 MiB that only it and the test see."""

    def __init__(self, folder, holder):
        super().__init__(folder, [f"--model=cart={folder / 'cart.json'}"])
        self.file = Path(shutil.copy(CARTPOLE, folder / "cart.json"))
        self._holder = holder
        self.disk = Path(f"/proc/{holder}/root{self.data_dir}")

    def command(self):
        enter = ["--user", "--mount", "--preserve-credentials"]
        return [tool("nsenter"), f"--target={self._holder}", *enter, *super().command()]

    def free_bytes(self):
        return shutil.disk_usage(self.disk).free

    def fill_disk(self):
        assert shutil.disk_usage(self.disk).total == 8 << 20
        with (self.disk / "other").open("ab", buffering=0) as other:
            other.write(bytes(self.free_bytes()))
        assert self.free_bytes() == 0


@pytest.fixture
def server(tmp_path):
    (tmp_path / "data").mkdir()
    mount = 'mount -t tmpfs -o size=8m small "$0" && echo mounted && exec cat'
    command = [tool("unshare"), "--map-root-user", "--mount", "sh", "-c", mount]
    with subprocess.Popen(
        [*command, tmp_path / "data"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user cannot mount a tmpfs")
        server = SmallDiskServer(tmp_path, holder.pid).start()
        try:
            yield server
        finally:
            if server.process is not None:
                server.kill()


@pytest.fixture
def client(server):
    with reflexd.Client(server.address, retry_for=PATIENCE) as client:
        yield client


def wide(features, outputs):
    layers = [{"type": "standardize"}, {"type": "dense", "out": outputs}]
    model = {"inputs": [{"shape": [features]}], "seed": 1, "layers": layers}
    return json.dumps(model).encode()


def names(client):
    return [model.name for model in client.models.list()]


@pytest.mark.parametrize("restart", ["none", "crash", "stop"])
def test_a_disk_that_others_have_filled_is_mended_by_deleting(server, client, restart):
    client.models.upload("large", wide(500, 1000))
    expected = client.evaluate("cart", EPISODE)
    if restart != "none":
        server.kill() if restart == "crash" else server.stop(signal.SIGINT)
    server.fill_disk()
    if restart != "none":
        server.start()
        server.fill_disk()  # Starting has emptied the log.
    assert np.array_equal(client.evaluate("cart", EPISODE), expected)
    with pytest.raises(reflexd.ResourceExhaustedError, match="delete a model"):
        client.models.upload("next", wide(100, 100))
    client.models.delete("large")
    assert server.free_bytes() > 1_500_000
    client.models.upload("next", wide(100, 100))
    server.kill()
    server.start()
    assert names(client) == ["cart", "next"]


def test_a_disk_that_statistics_have_filled_is_mended_by_deleting(server, client):
    client.models.upload("wide", wide(2000, 1))
    rows = np.random.default_rng(0).normal(size=(2, 2000))
    revision = 0
    with pytest.raises(reflexd.ResourceExhaustedError, match="delete a model"):
        while True:
            update = client.models.update_normalization("wide", rows)
            revision = update.revision
    server.kill()
    server.start()
    assert client.models.get_normalization("wide").revision == revision
    client.models.delete("wide")
    assert server.free_bytes() > 5 << 20  # The requests' receipts stay.


def test_an_operator_can_roll_back_and_stop_a_job_on_a_full_disk(server, client):
    training = client.training
    client.models.upload("cart", CARTPOLE)
    batch = {"observation": EPISODE, "force": EPISODE[..., :1]}
    dataset = training.upload_dataset({"x": np.zeros(250_000)})
    job = training.start("cart", window=3, checkpoint_every=100)
    training.feed(job, batch)
    server.restart()  # Which leaves the log no room to use again.
    training.get(job)
    training.feed(job, batch)
    server.fill_disk()
    client.models.activate("cart", 1)
    assert training.cancel(job).state == v1.JOB_STATE_CANCELLED
    server.kill()
    server.start()
    assert client.models.get("cart").active_version == 1
    assert training.get(job).state == v1.JOB_STATE_CANCELLED
    training.delete_dataset(dataset)
    assert server.free_bytes() > 500_000


def test_stored_versions_serve_when_nothing_new_can_be_stored(server, client):
    expected = client.evaluate("cart", EPISODE)
    robots = client.vector_session("cart", 5000, timeout=PATIENCE)
    robots.step(np.zeros((5000, 2)))
    server.fill_disk()
    server.process.send_signal(signal.SIGINT)
    assert server.wait() == 1
    server.fill_disk()
    server.file.write_bytes(wide(2, 1))
    server.start()
    assert server.events("model_file_not_stored")
    assert np.array_equal(client.evaluate("cart", EPISODE), expected)

    os.remove(server.disk / "other")
    server.restart()
    assert client.models.get("cart").active_version == 2


def test_a_file_that_found_no_room_overrides_no_later_upload(server, client):
    server.kill()
    server.fill_disk()
    server.file.write_bytes(wide(2, 1))
    server.start()
    os.remove(server.disk / "other")
    client.models.upload("cart", CARTPOLE)
    server.restart()
    assert client.models.get("cart").active_version == 2


def test_sessions_that_cannot_be_deleted_are_resumed_only_once(server, client):
    robot = client.session("cart", timeout=PATIENCE)
    robot.step([0, 0.05])
    server.stop(signal.SIGINT)
    with contextlib.suppress(FileNotFoundError):
        os.remove(server.disk / "reserve")
    server.fill_disk()
    assert server.start().ready["sessions_resumed"] == 1
    server.kill()
    os.remove(server.disk / "other")
    assert server.start().ready["sessions_resumed"] == 0
    robot.step([0, 0.05])  # From its token.
    assert server.restart().ready["sessions_resumed"] == 1


def test_a_recording_stops_before_it_crowds_out_an_upload(server, client):
    client.models.upload("wide", wide(2000, 1))
    client.models.update("wide", record=True)
    robots = client.vector_session("wide", 100, timeout=PATIENCE)
    noise = np.random.default_rng(0)
    for _ in range(12):  # More than the whole disk.
        robots.step(noise.normal(size=(100, 2000)))
        recording = client.training.download_recording("wide", sessions=robots.ids[0])
    assert "had to drop" in recording.notices[0]
    assert "free space" in server.events("log_stopped")[0]["error"]
    client.models.upload("next", wide(200, 200))
