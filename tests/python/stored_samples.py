"""Makes a sample of each stored format: stored_samples.py tests/data/stored/vN

Run it when a format gets a new version, in a new folder with a copy of
model.json. Never change an old folder: it stands for what users have on disk.
"""

import json
import lzma
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import reflexd
from database import running_database
from frame_support import arm, encode, mirror, picture
from harness import Server, program
from reflexd import v1

EPISODE = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 1, 2)
BATCH = {"x": EPISODE, "output": EPISODE[..., :1]}


def step(stub, number, **fields):
    request = v1.EvaluateStepRequest(
        model="m",
        sessions=["robot"],
        steps=[number],
        inputs=[v1.Tensor(values=EPISODE[number, 0])],
        return_states=True,
        **fields,
    )
    return stub.EvaluateStep(request)


def fill(server, folder):
    """Leaves a record of each kind. Returns what a later server must answer."""
    with reflexd.Client(server.address) as client, server.inference() as stub:
        models, training = client.models, client.training
        models.update_normalization("m", EPISODE, prior_count=4, request_id="once")
        models.update("m", keep_versions=5)
        dataset = training.upload_dataset(BATCH)
        training.wait(training.start("m", dataset, epochs=2, publish=True))
        models.activate("m", 1)
        job = training.start("m", optimizer="adam", learning_rate=0.1, window=4)
        training.feed(job, BATCH)
        training.cancel(job)

        # A sample is a copy of a store, where only a mark lets a session go on.
        first = step(stub, 0)
        second = step(stub, 1, marks=first.marks)
        (folder / "token").write_bytes(second.states[0])
        server.ctl("export", "m", "-o", folder / "sessions")
        models.download_to("m", folder / "model.safetensors")

        # The job that was never stopped.
        twin = training.start("m", optimizer="adam", learning_rate=0.1, window=4)
        losses = [training.feed(twin, BATCH).loss for _ in range(3)]
        training.cancel(twin)
        training.delete(twin)
        actions = [client.evaluate("m", EPISODE, version=v).ravel() for v in (1, 2)]
        return {
            "actions": np.array(actions).tolist(),
            "losses": losses,
            "marks": [list(first.marks), list(second.marks)],
        }


def logged_state(folder):
    """A state with a log and with revised statistics, after two steps."""
    model = {"m": folder / "model.json"}
    with reflexd.serve(model, program=program("reflexd")) as client:
        client.models.update_normalization("m", EPISODE, prior_count=4)
        session = client.session("m", "robot")
        for observation in EPISODE[:2, 0]:
            session.step(observation)
        assert session.state.startswith(b"RXL")
        (folder / "logged_state").write_bytes(session.state)


def guarded_token(folder):
    """A token that holds its action, after one step."""
    model = {"m": folder / "model.json"}
    with reflexd.serve(model, program=program("reflexd")) as client:
        client.models.update_normalization("m", EPISODE, prior_count=4)
        client.models.update("m", max_action_change=0)
        session = client.session("m", "robot")
        session.step(EPISODE[0, 0])
        (folder / "guarded_token").write_bytes(session.state)


def record(server):
    """Logs an episode with reports, and with a block that begins in its middle."""
    with reflexd.Client(server.address) as client:
        client.models.update_normalization("m", EPISODE, prior_count=4)
        client.models.update("m", record=True, record_max_seconds=2**32)
        with client.session("m", "robot") as session:
            for number, observation in enumerate(EPISODE[:3, 0]):
                session.step(observation)
                client.training.download_recording("m")
                if number < 2:
                    session.report(number)
            session.report(
                2, terminated=True, final_observation=EPISODE[3, 0], executed=[7]
            )
    server.stop()


def experience_logs(folder):
    """A data directory and a database, each with an experience log."""
    flags = [f"--model=m={folder / 'model.json'}", "--drain=0s"]
    with tempfile.TemporaryDirectory() as scratch, running_database() as database:
        local = Server(Path(scratch, "local"), flags)
        record(local.start())
        with tarfile.open(folder / "experience.tar.xz", "w:xz") as archive:
            for name in "reflexd.db", "experience":
                archive.add(local.data_dir / name, name)
        uri = database.create()
        record(Server(Path(scratch, "replica"), [*flags, "--store", uri]).start())
        (folder / "experience.sql").write_text(database.dump(uri))


def logged_frames(folder):
    """A data directory whose log has frames, and the files that they were."""
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(Path(scratch), ["--drain=0s"]).start()
        top, wrist = encode(picture(0)), encode(picture(1), "PNG")
        with reflexd.Client(server.address) as client:
            client.models.upload("m", arm(seeded=False))
            client.models.update("m", record=True, record_max_seconds=2**32)
            with client.session("m", "robot") as session:
                frames = {
                    "top": reflexd.Jpeg(top),
                    "wrist": reflexd.Png(wrist, bgr=True, range=(0, 1)),
                }
                for joints in EPISODE[:2, 0]:
                    session.step(frames | {"joints": joints})
        server.stop()
        (server.data_dir / "top.jpg").write_bytes(top)
        (server.data_dir / "wrist.png").write_bytes(wrist)
        with tarfile.open(folder / "frames.tar.xz", "w:xz") as archive:
            for name in "reflexd.db", "experience", "top.jpg", "wrist.png":
                archive.add(server.data_dir / name, name)


def logged_bytes(folder):
    """A data directory whose log has raw pixels, and the array that they were."""
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(Path(scratch), ["--drain=0s"]).start()
        top = np.random.default_rng(0).integers(0, 256, (3, 9, 11, 3), np.uint8)
        with reflexd.Client(server.address) as client:
            client.models.upload("m", mirror(top[0].shape))
            client.models.update("m", record=True, record_max_seconds=2**32)
            with client.session("m", "robot") as session:
                for frame in top:
                    session.step(frame)
        server.stop()
        np.save(server.data_dir / "top.npy", top)
        with tarfile.open(folder / "bytes.tar.xz", "w:xz") as archive:
            for name in "reflexd.db", "experience", "top.npy":
                archive.add(server.data_dir / name, name)


def main(folder):
    logged_bytes(folder)
    logged_frames(folder)
    experience_logs(folder)
    logged_state(folder)
    guarded_token(folder)
    flags = [f"--model=m={folder / 'model.json'}", "--drain=0s"]
    with tempfile.TemporaryDirectory() as scratch, running_database() as database:
        local = Server(Path(scratch, "local"), flags).start()
        expected = fill(local, folder)
        local.stop()
        contents = (local.data_dir / "reflexd.db").read_bytes()
        (folder / "reflexd.db.xz").write_bytes(lzma.compress(contents))

        uri = database.create()
        replica = Server(Path(scratch, "replica"), [*flags, "--store", uri]).start()
        assert fill(replica, folder) == expected
        replica.stop()
        (folder / "postgresql.sql").write_text(database.dump(uri))
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
