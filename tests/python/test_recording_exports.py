"""The libraries of MCAP and Minari read what a recording is exported as."""

import json
import sys

import minari
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from mcap.reader import NonSeekingReader, make_reader
from numpy.testing import assert_array_equal

import reflexd
from client_support import observations
from frame_support import HEIGHT, WIDTH, encode, mirror, picture, pixels
from harness import PATIENCE
from small_policies import JOINTS, policy

# A reader could take each of these for a number, a path or a formula.
IDS = ["007", "1e3", "../up/ünï", '=SUM("a")']
X = np.round(observations(5, len(IDS), 3) * 8)


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    with reflexd.Client(server.address) as client:
        yield client
        client.models.delete("m", force=True)


def deploy(client, model):
    client.models.upload("m", model)
    client.models.update("m", record=True)


def run_fleet(client):
    """Five steps, of which the third ends the episodes of the first three robots."""
    with client.vector_session("m", IDS, timeout=PATIENCE) as robots:
        actions = []
        for i, x in enumerate(X):
            actions.append(robots.step(x))
            if i == 2:
                robots.report(
                    np.arange(4) + 20,
                    terminated=[True, False, True, False],
                    truncated=[False, True, False, False],
                    final_observation=x + 100,
                    executed=-x,
                )
            elif i > 0:
                robots.report(np.arange(4) + 10 * i)
    return np.array(actions)


def read_mcap(path):
    """Each message, with its channel and what its schema decodes it as."""
    with path.open("rb") as file:
        found = list(make_reader(file, validate_crcs=True).iter_messages())
    schema = found[0][0]
    assert schema.encoding == "protobuf"
    pool = descriptor_pool.DescriptorPool()
    for definitions in descriptor_pb2.FileDescriptorSet.FromString(schema.data).file:
        pool.Add(definitions)
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(schema.name))
    return [(channel, m, kind.FromString(m.data)) for _, channel, m in found]


def export_mcap(server, client, folder):
    """Checks that reflexctl and Python write the same, and returns that."""
    server.ctl("recording", "m", "-o", folder / "cli.mcap")
    client.training.download_recording("m").save(folder / "python.mcap")
    contents = []
    for name in "cli.mcap", "python.mcap":
        with (folder / name).open("rb") as file:
            reader = make_reader(file)
            contents.append(
                [
                    (
                        s.name,
                        s.data,
                        c.topic,
                        c.metadata,
                        m.log_time,
                        m.sequence,
                        m.data,
                    )
                    for s, c, m in reader.iter_messages()
                ]
                + [(record.name, record.metadata) for record in reader.iter_metadata()]
            )
    assert contents[0] == contents[1]
    return read_mcap(folder / "cli.mcap")


def joints(message):
    return [getattr(message, name) for name in JOINTS]


@pytest.mark.parametrize("recurrent", [True, False])
def test_mcap_has_each_step_with_its_joints_names(server, client, tmp_path, recurrent):
    deploy(client, policy(recurrent=recurrent, names=JOINTS))
    actions = run_fleet(client)
    messages = export_mcap(server, client, tmp_path)
    assert {channel.topic for channel, _, _ in messages} == {
        "/steps/007",
        "/steps/1e3",
        "/steps/%2E%2E%2Fup%2F%C3%BCn%C3%AF",
        "/steps/%3DSUM%28%22a%22%29",
    }
    assert len(messages) == 20
    for channel, message, step in messages:
        robot, i = IDS.index(step.session), step.step
        assert channel.metadata == {"session": step.session}
        assert message.sequence == i
        assert joints(step.inputs.input) == X[i, robot].tolist()
        assert joints(step.outputs.output) == actions[i, robot].tolist()
        executed = -X[i, robot] if i == 2 else actions[i, robot]
        assert joints(step.executed) == executed.tolist()
        assert step.HasField("reward") == (i > 0)
        assert step.reward == (10 * i + robot if i > 0 else 0)
        assert step.terminated == (i == 2 and robot in (0, 2))
        assert step.started == (i == 0 or (i == 3 and robot < 3))
        assert step.HasField("final_observation") == (i == 2 and robot < 3)
        if step.HasField("final_observation"):
            assert joints(step.final_observation.input) == (X[2, robot] + 100).tolist()
    times = np.sort(client.training.download_recording("m").arrays["time"], axis=None)
    assert [m.log_time / 1e9 for _, m, _ in messages] == pytest.approx(times, abs=1e-6)


def two_ports(first, second, names):
    ports = [{"name": first, "shape": [2, 3]}, {"name": second, "shape": [2, 3]}]
    return json.dumps(
        {
            "inputs": ports,
            "layers": [{"type": "add", "inputs": [first, second]}],
            "metadata": {f"reflexd.elements.{first}": names},
        }
    ).encode()


def test_names_that_protobuf_would_refuse(server, client, tmp_path):
    deploy(client, two_ports("arm/left", "time", ["1st joint", "a_b", "aB"]))
    values = np.arange(6).reshape(2, 3)
    client.session("m", timeout=PATIENCE).step({"arm/left": values, "time": -values})
    ((_, _, step),) = export_mcap(server, client, tmp_path)
    rows = [[r._1st_joint, r.a_b, r.aB_2] for r in step.inputs.arm_left]
    assert rows == values.tolist()
    assert step.inputs.time == [0, -1, -2, -3, -4, -5]
    with (tmp_path / "cli.mcap").open("rb") as file:
        first = next(make_reader(file).iter_metadata())
    assert (first.name, first.metadata) == (
        "inputs.arm_left",
        {"port": "arm/left", "shape": "2,3", "elements": "1st joint\na_b\naB"},
    )


def test_a_viewer_can_seek_in_a_long_file_or_stream_it(server, client, tmp_path):
    deploy(client, policy(size=256))
    with client.vector_session("m", 16, timeout=PATIENCE) as robots:
        for x in observations(64, 16, 256):
            robots.step(x)
    path = tmp_path / "fleet.bin"
    server.ctl("recording", "m", "--format", "mcap", "-o", path)
    with path.open("rb") as file:
        streamed = [m for _, _, m in NonSeekingReader(file).iter_messages()]
    with path.open("rb") as file:
        reader = make_reader(file)
        summary = reader.get_summary()
        assert summary.statistics.message_count == len(streamed) == 1024
        assert summary.statistics.chunk_count == len(summary.chunk_indexes) > 2
        since = streamed[-100].log_time
        late = reader.iter_messages([summary.channels[3].topic], starting_at=since)
        assert [m for _, _, m in late] == [
            m for m in streamed if m.channel_id == 3 and m.log_time >= since
        ]


@pytest.mark.parametrize("recurrent", [True, False])
def test_minari_has_each_episode_with_its_last_observation(client, recurrent):
    deploy(client, policy(recurrent=recurrent))
    actions = run_fleet(client)
    actions[2] = -X[2]
    client.training.download_recording("m").to_minari("fleet/walk-v0", author="A")
    dataset = minari.load_dataset("fleet/walk-v0")
    origins = dataset.storage.get_episode_metadata(range(dataset.total_episodes))
    episodes = {}
    for origin, episode in zip(origins, dataset.iterate_episodes(), strict=True):
        assert dataset.observation_space.contains(episode.observations[0])
        assert dataset.action_space.contains(episode.actions[0])
        episodes.setdefault(origin["session"], []).append(episode)
    assert sorted(episodes) == sorted(IDS) and dataset.total_steps == 16

    for robot, name in enumerate(IDS[:3]):
        ended, cut = episodes[name]
        assert_array_equal(ended.observations, [*X[:3, robot], X[2, robot] + 100])
        assert_array_equal(ended.actions, actions[:3, robot])
        assert ended.rewards.tolist() == [0, 10 + robot, 20 + robot]
        assert ended.infos["reported"].tolist() == [False, False, True, True]
        assert ended.terminations.tolist() == [False, False, robot != 1]
        assert ended.truncations.tolist() == [False, False, robot == 1]
        # Nothing shows what the last action led to.
        assert_array_equal(cut.observations, X[3:, robot])
        assert (cut.rewards.tolist(), cut.truncations.tolist()) == (
            [30 + robot],
            [True],
        )
    (whole,) = episodes[IDS[3]]
    assert_array_equal(whole.observations, X[:, 3])
    assert whole.truncations.tolist() == [False, False, False, True]


def test_minari_with_several_inputs_and_no_final_observation(client):
    deploy(client, two_ports("arm/left", "reward", JOINTS))
    values = observations(2, 2, 3)
    with client.session("m", "a\0b", timeout=PATIENCE) as robot:
        robot.step({"arm/left": values[0], "reward": values[1]})
        with pytest.raises(ValueError, match="followed by an observation"):
            client.training.download_recording("m").to_minari("arm-v0")
        robot.report(-5, terminated=True)
    client.training.download_recording("m").to_minari("arm-v0")
    (episode,) = minari.load_dataset("arm-v0")
    assert_array_equal(episode.observations["arm%2Fleft"], [values[0]] * 2)
    assert (episode.rewards.tolist(), episode.terminations.tolist()) == ([-5], [True])


def test_every_export_has_the_pixels_of_jpeg_frames(server, client, tmp_path):
    deploy(client, mirror())
    files = [encode(picture(seed)) for seed in range(3)]
    x = np.array([pixels(file) for file in files])
    with client.session("m", "r", timeout=PATIENCE) as robot:
        for file in files:
            robot.step(reflexd.Jpeg(file))

    server.ctl("recording", "m", "-o", tmp_path / "frames.npz")
    assert_array_equal(np.load(tmp_path / "frames.npz")["top"], x)
    seen = [step.inputs.top for _, _, step in export_mcap(server, client, tmp_path)]
    assert_array_equal(np.reshape(seen, (3, HEIGHT, WIDTH, 3)), x)
    client.training.download_recording("m").to_minari("frames-v0")
    (episode,) = minari.load_dataset("frames-v0")
    assert_array_equal(episode.observations, x)


def test_an_export_that_cannot_be_made_says_why(client, tmp_path, monkeypatch):
    deploy(client, policy())
    run_fleet(client)
    recording = client.training.download_recording("m")
    recording.save(tmp_path / "fall.npz")
    loaded = reflexd.Recording.load(tmp_path / "fall.npz")
    assert loaded.session_names == recording.session_names
    with pytest.raises(ValueError, match="export what download_recording returns"):
        loaded.save(tmp_path / "fall.mcap")
    with pytest.raises(ValueError, match=r"\.npz or \.mcap"):
        recording.save(tmp_path / "fall.bag")
    monkeypatch.delitem(sys.modules, "reflexd._mcap", raising=False)
    monkeypatch.setitem(sys.modules, "mcap.writer", None)
    with pytest.raises(ImportError, match=r'pip install "reflexd\[mcap\]"'):
        recording.save(tmp_path / "fall.mcap")
    assert [path.name for path in tmp_path.iterdir()] == ["fall.npz"]
