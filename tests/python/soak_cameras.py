"""The soak's robots with cameras. See soak.py."""

import itertools
import time

import msgpack
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from websockets.sync.client import connect

import reflexd
from chunk_support import planner
from frame_support import encode, mirror, picture, pixels
from harness import PATIENCE
from lerobot_examples import converted, example_of

SESSION_TTL = 5  # Seconds.
NAMES = ["frames", "robots_with_chunks", "robots_of_openpi", "sampler"]


def as_openpi_array(array):
    fields = {b"dtype": array.dtype.str, b"shape": array.shape}
    return {b"__ndarray__": True, b"data": array.tobytes(), **fields}


class CameraActivities:
    def frames(self, client, dice):
        """The policy adds up an episode's pixels. Its recording keeps the files."""
        client.models.upload("eye", mirror(sums=True))
        client.models.update("eye", record=True, record_max_bytes=1 << 20)
        kinds = [("JPEG", reflexd.Jpeg), ("PNG", reflexd.Png)]
        for episode in itertools.count():
            seen = []
            with client.session("eye", f"eye-{episode}", timeout=PATIENCE) as robot:
                for kind, frame in 5 * kinds:
                    file = encode(picture(dice.integers(1000)), kind)
                    seen.append(pixels(file))
                    assert_array_equal(robot.step(frame(file)), np.sum(seen, axis=0))
                    yield 0.03
                try:
                    robot.step(frame(file[:-20]))
                    raise AssertionError("a truncated frame was accepted")
                except reflexd.InvalidArgumentError:
                    pass
            recording = client.training.download_recording("eye", sessions=robot.id)
            assert_array_equal(recording.arrays["top"][:, 0], seen)

    def robots_with_chunks(self, client, _):
        """An action has its observation's number, and the ticks since that one."""
        client.models.upload("planner", planner(50, size=2))
        options = {"rate": 50, "blend": False, "timeout": PATIENCE}
        while True:
            with client.chunk_session("planner", **options) as robot:
                ticks, used, give_up = [], set(), time.monotonic() + PATIENCE
                while len(used) < 3:
                    assert time.monotonic() < give_up, "no further chunk has come"
                    try:
                        action = robot.step([1000 * len(ticks), 0])
                    except reflexd.DeadlineExceededError:  # The machine has stalled.
                        action = None
                    ticks.append(robot.tick)
                    if action is not None:
                        used.add(observed := int(action[0] // 1000))
                        assert action[1] == ticks[-1] - ticks[observed], action
                    yield 0.02

    def robots_of_openpi(self, client, dice):
        """Each connection has two episodes, parted by a reset."""
        client.models.upload("adder", mirror(sums=True))
        address = f"ws://{self.server.ready['websocket_listen']}/adder"

        def converse(socket):
            def ask(message):
                socket.send(msgpack.packb(message))
                return socket.recv(PATIENCE)

            socket.recv(PATIENCE)
            sent = time.monotonic()
            for _ in range(2):
                images = [np.asarray(picture(n)) for n in dice.integers(1000, size=8)]
                for image, total in zip(images, np.cumsum(images, 0), strict=True):
                    earlier, sent = sent, time.monotonic()
                    reply = ask({"top": as_openpi_array(image)})
                    if isinstance(reply, str):  # Only a stall may cost the session.
                        assert time.monotonic() - earlier > SESSION_TTL, reply
                        return
                    data = msgpack.unpackb(reply)["actions"][b"data"]
                    assert_array_equal(np.frombuffer(data, np.float32), total.ravel())
                    yield 0.03
                ask({"endpoint": "reset"})

        while True:
            with connect(address, open_timeout=PATIENCE, legacy=True) as socket:
                yield from converse(socket)

    def sampler(self, client, dice):
        """LeRobot's diffusion gives LeRobot's chunk, but only from the same noise."""
        client.models.upload("diffusion", converted("diffusion"))
        inputs, expected = example_of("diffusion")
        while True:
            with client.session("diffusion", "0", seed=0, timeout=PATIENCE) as arm:
                assert_allclose(arm.step(inputs), expected, atol=1e-3)
                assert not np.allclose(arm.step(inputs), expected, atol=1e-3)
            # A session's own close may give up, and the noise follows from the step.
            client.close_sessions("diffusion", ["0"])
            yield 0.2
