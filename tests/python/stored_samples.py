"""Makes a sample of each stored format: stored_samples.py FOLDER [MAKER...]

Run it when a format gets a new version, in a new tests/data/stored/vN with a copy of
model.json and robot.yaml. Never change a released folder: users have such files.
"""

import base64
import ctypes
import json
import lzma
import struct
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.json_format import MessageToDict

import reflexd
from database import running_database
from frame_support import arm, encode, mirror, picture
from harness import PATIENCE, Server, program, wait_for
from learning_support import Aiming, linear
from onnx_text import model_of
from reflexd import v1
from robot_support import served_outputs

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


def pack(server, path, *more):
    with tarfile.open(path, "w:xz") as archive:
        for name in "reflexd.db", "experience", *more:
            if (server.data_dir / name).exists():  # PPO logs no steps.
                archive.add(server.data_dir / name, name)


def write_json(path, values):
    path.write_text(json.dumps(values, indent=1) + "\n")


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
        pack(local, folder / "experience.tar.xz")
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
        pack(server, folder / "frames.tar.xz", "top.jpg", "wrist.png")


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
        pack(server, folder / "bytes.tar.xz", "top.npy")


def recording_file(folder):
    """With a report, a final observation and a state, as `reflexctl` saves it."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = [f"--model=m={folder / 'model.json'}", "--drain=0s"]
        server = Server(Path(scratch), flags)
        record(server.start())
        server.start().ctl("recording", "m", "-o", folder / "recording.npz")
        server.stop()


def postdate(segment, record_format=1):
    """Moves its blocks to the year 2200, or else they would expire in 30 days."""
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.argtypes, xxh3.restype = [ctypes.c_char_p, ctypes.c_size_t], ctypes.c_uint64
    data, start, time = bytearray(segment.read_bytes()), 0, 7_258_118_400 * 10**9
    while start < len(data):  # See log_block.h.
        keys, _, frames = struct.unpack_from("<III", data, start + 28)
        struct.pack_into("<Iqq", data, start + 4, record_format, time, time)
        struct.pack_into("<Q", data, start + 48, xxh3(bytes(data[start:]), 48))
        start += 56 + 4 * keys + frames
    segment.unlink()
    serial = segment.stem.partition("_")[0]
    segment.with_stem(f"{serial}_{time}_{time}").write_bytes(data)


def rollout_facts(client):
    model = client.models.get("aim")
    settings = MessageToDict(model.settings)
    outcomes = client.models.compare("aim", 1, 2).versions
    return {
        "settings": settings,
        "canary": [model.canary_version, *model.canary_sessions],
        "rules": MessageToDict(model.canary_rules),
        "shadow": MessageToDict(client.models.get_shadow("aim")),
        "outcomes": [
            [v.episodes, v.robots, v.terminations, v.mean_return] for v in outcomes
        ],
    }


def rollout(folder):
    """A data directory with guards, a canary, a shadow, and their two streams."""
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(Path(scratch), ["--drain=0s"]).start()
        with reflexd.Client(server.address) as client:
            for gain in 1, 2, 3:
                client.models.upload("aim", linear(gain), hold=gain > 1)
            client.models.update("aim", action_min=-4, action_max=4)
            client.models.set_canary("aim", 2, sessions="new", max_violations=100)
            client.models.set_shadow("aim", 3)
            for id, reward in ("old", 1), ("new", 3):
                with client.session("aim", id) as robot:
                    for last in False, True:
                        robot.step([0.5])
                        robot.report(reward, terminated=last)
            write_json(folder / "rollout.json", rollout_facts(client))
        server.stop()
        for segment in list(server.data_dir.glob("experience/*/*")):
            postdate(segment)
        pack(server, folder / "rollout.tar.xz")


# Those that a job builds are much larger.
CRITICS = {
    "ppo": """(float[N, 1] target) => (float[N, 1] value) {
        value = MatMul(target, w(1, 1)) }""",
    "sac": """(float[N, 1] target, float[N, 1] action) => (float[N, 2] q) {
        both = Concat<axis = 1>(target, action)
        q = MatMul(both, w(2, 2)) }""",
}
LEARNING = {
    "ppo": {"steps_per_round": 128},
    "sac": {"batch_size": 8, "updates_per_step": 0.25},
}


def learning_facts(client):
    """The job's counts, and what its weights and its noise give."""
    (job,) = client.training.list()
    ids = ["a", "b", "c"]
    options = {"explore": True, "seed": 1, "timeout": PATIENCE}
    with client.vector_session("aim", ids, **options) as robots:
        actions = robots.step([[-1], [0], [1]]).ravel().tolist()
        assert robots.last.versions == [job.exploring_version] * 3
    progress = job.progress
    counts = [progress.step, progress.episodes, progress.updates]
    return {"counts": counts, "values": [progress.mean_return, *actions]}


def learn_half(server, algorithm):
    """Stops the server in the middle of a job, which has been resumed once."""
    model = json.loads(linear(0.5))
    model["layers"][0]["activation"] = "tanh"
    critic = base64.b64encode(model_of(CRITICS[algorithm], 17)).decode()
    model["metadata"] = {"reflexd.attachment.critic": critic}
    with reflexd.Client(server.start().address) as client:
        client.models.upload("aim", json.dumps(model).encode())
        client.models.update("aim", record_max_seconds=2**32)
        settings = LEARNING[algorithm] | {"action_min": -1, "action_max": 1}
        job = client.learn("aim", algorithm, 2048, **settings)
        with Aiming(client) as robots:
            robots.play(1024)
        wait_for("a round", lambda: client.training.get(job).progress.updates)
        client.training.cancel(job)
        client.training.resume(job)
        facts = learning_facts(client)
    server.stop()
    return facts


def learning_jobs(folder):
    """Each algorithm's job in a data directory, and SAC's in a database too."""
    expected = {}
    with tempfile.TemporaryDirectory() as scratch, running_database() as database:
        for algorithm in LEARNING:
            server = Server(Path(scratch, algorithm), ["--drain=0s"])
            name = f"job_{algorithm}.tar.xz"
            expected[name] = learn_half(server, algorithm)
            pack(server, folder / name)
        uri, name = database.create(), "job_sac.sql.xz"
        replica = Server(Path(scratch, "replica"), ["--drain=0s", "--store", uri])
        expected[name] = learn_half(replica, "sac")
        (folder / name).write_bytes(lzma.compress(database.dump(uri).encode()))
    write_json(folder / "jobs.json", expected)


def joint_targets(client, model):
    """For three steps of the robot in robot.yaml."""
    inputs = client.models.get(model).inputs
    sensors = {
        port.name: np.cos(np.arange(3 * port.shape[0]) + len(port.name)).reshape(
            3, 1, -1
        )
        for port in inputs
    }
    sensors["orientation"] /= np.linalg.norm(sensors["orientation"], axis=2)[..., None]
    return served_outputs(client, model, sensors)["joint_target"].ravel().tolist()


def described_robot(folder):
    """A policy, what the converter makes of it with robot.yaml, and that as stored."""
    graph = """(float[N, 36] obs) => (float[N, 3] actions) {
        actions = MatMul(obs, w(36, 3)) }"""
    policy, wrapped = folder / "robot_policy.onnx", folder / "robot.onnx"
    model = onnx.load_from_string(model_of(graph, 17))
    noise = {"distribution": "gaussian", "std": [0.1, 0.2, 0.3]}
    onnx.helper.set_model_props(model, {"reflexd.noise": json.dumps(noise)})
    onnx.save(model, policy)
    reflexd.convert(policy, wrapped, robot=folder / "robot.yaml")
    with reflexd.serve({"m": wrapped}, program=program("reflexd")) as client:
        client.models.download_to("m", folder / "robot.safetensors")
        write_json(folder / "robot.json", joint_targets(client, "m"))


def stores(folder):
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
    write_json(folder / "expected.json", expected)


MAKERS = [stores, logged_state, guarded_token, experience_logs, logged_frames]
MAKERS += [logged_bytes, recording_file, rollout, learning_jobs, described_robot]

if __name__ == "__main__":
    for make in MAKERS:
        if make.__name__ in sys.argv[2:] or not sys.argv[2:]:
            make(Path(sys.argv[1]))
