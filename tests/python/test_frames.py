"""JPEG and PNG frames, through every client. Pillow gives the expected pixels."""

import json
import os
import re
import struct
import subprocess
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import reflexd
from any_robot import robot_on
from frame_support import HEIGHT, WIDTH, arm, encode, mirror, picture, pixels
from harness import PATIENCE, program
from reflexd import InvalidArgumentError, Jpeg, Png, v1

JPEGS = [encode(picture(seed)) for seed in range(6)]
JPEG, PNG = JPEGS[0], encode(picture(), "PNG")
PROGRESSIVE = encode(picture(), progressive=True)
HWC, CHW = (HEIGHT, WIDTH, 3), (3, HEIGHT, WIDTH)


@pytest.fixture(scope="module")
def server(serve_module, unix_socket):
    return serve_module(f"--unix-socket={unix_socket}", "--max-request-bytes=1048576")


@pytest.fixture
def upload(client):
    """Makes the model "m", for one test."""
    yield lambda model, **options: client.models.upload("m", model, **options)
    client.models.delete("m", force=True)


def png_of(*chunks, width=WIDTH, interlaced=False):
    header = struct.pack(">IIBBBBB", width, HEIGHT, 8, 2, 0, 0, interlaced)
    return PNG[:8] + b"".join(
        struct.pack(">I", len(data))
        + kind
        + data
        + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in ((b"IHDR", header), *chunks, (b"IEND", b""))
    )


def scanlines(rows):
    return b"".join(b"\0" + row.tobytes() for row in rows)


def interlaced_png():
    """Pillow reads these, but does not write them."""
    starts = (0, 0), (0, 4), (4, 0), (0, 2), (2, 0), (0, 1), (1, 0)
    strides = (8, 8), (8, 8), (8, 4), (4, 4), (4, 2), (2, 2), (2, 1)
    data = b"".join(
        scanlines(pixels(PNG)[y::down, x::across])
        for (y, x), (down, across) in zip(starts, strides, strict=True)
    )
    return png_of((b"IDAT", zlib.compress(data)), interlaced=True)


def test_pixels_equal_pillows_for_every_kind_of_file(client, upload):
    image = picture()
    translucent = image.convert("RGBA")
    translucent.putalpha(picture(1).convert("L"))
    files = [
        *(encode(image, subsampling=each, quality=90) for each in (0, 1, 2)),
        PROGRESSIVE,
        encode(image, optimize=True, restart_marker_blocks=2, comment="arm"),
        encode(image.convert("L")),
        encode(image.convert("L"), progressive=True),
        JPEG + bytes(100),  # As from a driver's buffer.
        *(encode(image.convert(mode), "PNG") for mode in ("RGB", "L", "LA", "P", "1")),
        encode(image.quantize(16), "PNG", bits=4, transparency=3),
        encode(translucent, "PNG", icc_profile=b"no profile"),
        interlaced_png(),
    ]
    upload(mirror())
    assert_array_equal(
        client.evaluate("m", list(map(Jpeg, files))), list(map(pixels, files))
    )
    upload(mirror((HEIGHT, WIDTH)), allow_port_change=True)
    assert_array_equal(
        client.evaluate("m", list(map(Jpeg, files))), [pixels(f, "L") for f in files]
    )


@pytest.mark.parametrize(
    ("shape", "bgr", "expected"),
    [
        (HWC, True, pixels(PNG)[..., ::-1]),
        (CHW, False, pixels(PNG).transpose(2, 0, 1)),
        (CHW, True, pixels(PNG).transpose(2, 0, 1)[::-1]),
        ((HEIGHT, WIDTH, 1), False, pixels(PNG, "L")[..., None]),
        ((1, HEIGHT, WIDTH), True, pixels(PNG, "L")[None]),
    ],
)
def test_the_port_gives_the_layout(client, upload, shape, bgr, expected):
    upload(mirror(shape))
    assert_array_equal(client.evaluate("m", Png(PNG, bgr=bgr)), [expected])


def test_only_a_uint8_port_needs_no_range(client, upload):
    upload(mirror(dtype="float32"))
    x = np.float32([pixels(PNG)])
    for ends, expected in ((0, 1), x / 255), ((0, 255), x), ((-1, 1), x / 127.5 - 1):
        assert_array_equal(client.evaluate("m", Png(PNG, range=ends)), expected)
    with pytest.raises(InvalidArgumentError, match=r"float32.*such as 0 to 1"):
        client.evaluate("m", Png(PNG))
    for ends in (0, 0), (0, np.inf), (np.nan, 1):
        with pytest.raises(InvalidArgumentError, match="no range of pixels"):
            client.evaluate("m", Png(PNG, range=ends))
    upload(mirror(), allow_port_change=True)
    with pytest.raises(InvalidArgumentError, match="give no range"):
        client.evaluate("m", Png(PNG, range=(0, 1)))


def test_a_session_on_an_older_float_port_never_gets_uint8s_range(client, upload):
    upload(mirror(dtype="float32", sums=True))
    session = client.session("m")
    session.step(Png(PNG, range=(0, 1)))
    upload(mirror(sums=True), allow_port_change=True)
    with pytest.raises(InvalidArgumentError, match="decoded for version"):
        session.step(Png(PNG))
    session.reset()
    assert_array_equal(session.step(Png(PNG)), pixels(PNG))


def test_leading_axes_and_stacks_of_frames(client, upload):
    upload(mirror((2, *CHW), sums=True))
    files = np.array(list(map(Jpeg, JPEGS))).reshape(3, 1, 2).tolist()
    x = np.float32([pixels(file).transpose(2, 0, 1) for file in JPEGS])
    expected = x.reshape(3, 1, 2, *CHW).cumsum(axis=0)
    assert_array_equal(client.evaluate("m", {"top": files}), expected)
    with pytest.raises(InvalidArgumentError, match="2 frames a row but got 1"):
        client.evaluate("m", Jpeg(JPEG))
    with pytest.raises(ValueError, match="differ in their bgr or range"):
        client.evaluate("m", [Jpeg(JPEG), Jpeg(JPEG, bgr=True)])


@pytest.mark.parametrize(
    ("shape", "cause"), [((5,), "takes no frames"), ((3, 8, 3), "first or last")]
)
def test_a_port_that_is_no_picture_is_refused(client, upload, shape, cause):
    upload(mirror(shape))
    with pytest.raises(InvalidArgumentError, match=cause):
        client.evaluate("m", Jpeg(JPEG))


def test_a_path_or_bare_bytes_get_the_remedy(client, upload, tmp_path):
    upload(mirror())
    for path in "frame.jpg", tmp_path / "frame.jpg":
        with pytest.raises(TypeError, match="not its path"):
            Jpeg(path)
    with client.session("m") as session:
        for observation in JPEG, {"top": JPEG}:
            with pytest.raises(TypeError, match=r"in reflexd\.Jpeg"):
                session.step(observation)
    with pytest.raises(TypeError, match=r"in reflexd\.Jpeg"):
        client.evaluate("m", [JPEG, PNG])


def test_no_beginning_of_a_file_passes_for_a_frame(client, upload):
    upload(mirror())
    scans = [found.start() for found in re.finditer(b"\xff\xda", PROGRESSIVE)]
    cut = [
        *(f[:size] for f in (JPEG, PROGRESSIVE, PNG) for size in range(0, len(f), 61)),
        *(file[:-1] for file in (JPEG, PROGRESSIVE, PNG)),
        # These have their last marker, so only their data tell.
        JPEG[:-40] + b"\xff\xd9",
        *(PROGRESSIVE[:at] + b"\xff\xd9" for at in scans),
        png_of((b"IDAT", zlib.compress(scanlines(pixels(PNG)[:-1])))),
    ]
    with client.session("m") as session:
        for file in cut:
            with pytest.raises(InvalidArgumentError, match=r"truncated|neither"):
                session.step(Jpeg(file))
        assert_array_equal(session.step(Jpeg(JPEG)), pixels(JPEG))


def with_size(jpeg, height, width):
    at = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:at] + struct.pack(">HH", height, width) + jpeg[at + 4 :]


def with_many_scans():
    """The first scan of a progressive file may come again and again."""
    file = encode(picture().convert("L"), progressive=True)
    start = file.index(b"\xff\xda")
    scan = bytearray(file[start : file.index(b"\xff\xc4", start)])
    scan[9] = 0  # It has all bits, so that no later scan has to refine them.
    return file[:start] + bytes(scan) * 40 + b"\xff\xd9"


ROWS = zlib.compress(scanlines(pixels(PNG)))
BAD_FILES = {
    "34 high, but the port takes 34 by 21": encode(picture(0, WIDTH, HEIGHT)),
    "60000 pixels wide": with_size(JPEG, 60_000, 60_000),
    "900000 pixels wide": png_of((b"IDAT", b""), width=900_000),
    "neither a JPEG nor a PNG": encode(picture(), "BMP"),
    "16 bits": encode(picture().convert("L").convert("I;16"), "PNG"),
    "neither grey nor": encode(picture().convert("CMYK")),
    "arithmetic": JPEG.replace(b"\xff\xc0", b"\xff\xc9"),
    "more than 32 scans": with_many_scans(),
    "JPEG is truncated or damaged": JPEG[:-90] + b"\xff\xd3" + JPEG[-88:],
    "PNG is truncated or damaged": PNG[:99] + bytes([PNG[99] ^ 1]) + PNG[100:],
    "incorrect data check": png_of((b"IDAT", ROWS[:-4]), (b"IDAT", bytes(4))),
    "much image data": png_of((b"IDAT", zlib.compress(bytes(1 << 20)))),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(client, upload, cause):
    upload(mirror())
    with pytest.raises(InvalidArgumentError, match=f"frame 1 of input 'top'.*{cause}"):
        client.evaluate("m", {"top": [Jpeg(JPEG), Jpeg(BAD_FILES[cause])]})


@pytest.mark.parametrize("local", [False, True])
def test_decoded_pixels_count_against_the_limit(server, upload, unix_socket, local):
    upload(mirror((800, 500, 3)))
    file = encode(picture().resize((500, 800)), quality=10)
    assert len(file) < 100_000
    with (
        reflexd.Client(f"unix:{unix_socket}" if local else server.address) as client,
        pytest.raises(reflexd.ResourceExhaustedError, match="with its frames decoded"),
    ):
        client.session("m", timeout=PATIENCE).step(Jpeg(file))


@pytest.mark.parametrize("local", [False, True])
def test_sessions_take_frames(server, connect, upload, unix_socket, local):
    upload(mirror(sums=True))
    client = connect(f"unix:{unix_socket}" if local else server.address)
    one = client.session("m", timeout=PATIENCE)
    many = client.vector_session("m", 2, timeout=PATIENCE)
    one.wait_ready()
    x = np.float32(list(map(pixels, JPEGS)))
    buffer = bytearray(JPEG)
    frame = Jpeg(buffer)
    buffer.clear()
    assert_array_equal(one.step(frame), x[0])
    assert_array_equal(one.step({"top": Jpeg(JPEGS[1])}), x[0] + x[1])
    assert one.uses_shared_memory == local
    many.step([Jpeg(JPEGS[2]), Jpeg(JPEGS[3])])
    assert_array_equal(many.step([Jpeg(JPEGS[4]), Jpeg(JPEGS[5])]), x[2:4] + x[4:6])


def test_a_retry_gets_the_first_reply(server, upload):
    upload(mirror(sums=True))

    def step(number, file):
        request = v1.EvaluateStepRequest(
            model="m", sessions=["r"], steps=[number], frames=[{"files": [file]}]
        )
        return np.reshape(stub.EvaluateStep(request).outputs[0].values, HWC)

    with server.inference() as stub:
        step(0, JPEG)
        for _ in range(2):
            assert_array_equal(step(1, PNG), np.float32(pixels(JPEG)) + pixels(PNG))


def test_a_state_holds_steps_with_frames_among_logged_ones(client, upload):
    upload(mirror((8, 8), sums=True))
    file = encode(picture(0, 8, 8), "PNG")
    x = pixels(file, "L")
    session = client.session("m", "r")
    for count, observation in enumerate([x, x, Png(file), x, Png(file), Png(file), x]):
        session.step(observation)
        if isinstance(observation, Png):
            assert not session.state.startswith(b"RXL")
        if count > 3:
            client.close_sessions("m", ["r"])
    assert_array_equal(session.step(x), 8 * np.float32(x))


def observe(number):
    top, wrist = JPEGS[number % 6], encode(picture(number), "PNG")
    joints = np.float32([number, 1])
    framed = {"top": Jpeg(top), "wrist": Png(wrist, bgr=True, range=(0, 1))}
    wrist = np.float32(pixels(wrist)).transpose(2, 0, 1)[::-1] / 255
    plain = {"top": pixels(top), "wrist": wrist, "joints": joints}
    return framed | {"joints": joints}, plain


@pytest.mark.parametrize("local", [False, True])
def test_a_cpp_session_takes_frames_and_bytes(
    server, client, upload, unix_socket, tmp_path, local
):
    upload(mirror(sums=True))
    files = {"jpeg": JPEG, "png": PNG, "raw": pixels(PNG).tobytes(), "cut": JPEG[:-9]}
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    x, y = np.float32(pixels(JPEG)), np.float32(pixels(PNG))
    with robot_on("cpp", f"unix:{unix_socket}" if local else server.address) as robot:

        def step(kind, name):
            return robot.step_on_files(kind, "top", tmp_path / name)

        assert_array_equal(step("frame", "jpeg"), x.ravel())
        assert step("frame", "cut") == "INVALID_ARGUMENT"
        assert_array_equal(step("raw", "raw"), (x + y).ravel())
        client.close_sessions("m", ["r"])  # The client's token brings it back.
        assert_array_equal(step("frame", "png"), (x + 2 * y).ravel())
        assert robot.uses_shared_memory == local
        upload(mirror(CHW, "float32"), allow_port_change=True)
        robot.reset()
        assert_array_equal(step("bgr", "png"), y.transpose(2, 0, 1)[::-1].ravel() / 255)


def test_a_refused_row_leaves_the_others_frames_to_run(client, upload):
    upload(arm())
    framed, plain = observe(0)
    rows = {name: [value, value] for name, value in framed.items()}
    robots = client.vector_session("m", 2, partial=True)
    actions = robots.step(rows | {"joints": [[np.nan, 0], plain["joints"]]})
    assert list(robots.last.errors) == [0]
    assert_array_equal(actions[1], client.session("m").step(plain))
    assert_array_equal(robots.step(rows)[0], actions[1])


def test_guards_and_shadows_see_the_pixels(client, upload):
    upload(mirror())
    client.models.update("m", action_max=100)
    client.models.set_shadow("m", upload(mirror(), hold=True).version)
    session = client.session("m")
    assert_array_equal(session.step(Jpeg(JPEG)), np.minimum(pixels(JPEG), 100))
    report = client.models.get_shadow("m")
    assert (report.steps, report.largest_session) == (1, "")


def test_a_recording_has_the_pixels_that_ran(client, upload):
    upload(arm())
    client.models.update("m", record=True)
    steps = [observe(number) for number in range(8)]
    with client.session("m", "r") as session:
        for number, (framed, plain) in enumerate(steps):
            session.step(
                {3: plain, 4: framed | {"top": plain["top"]}}.get(number, framed)
            )
            if number < 7:
                session.report(number)
        with pytest.raises(TypeError, match="cannot be frames"):
            session.report(0, terminated=True, final_observation=framed)
        session.report(0, terminated=True, final_observation=plain)
    recording = client.training.download_recording("m")
    for port in plain:
        assert_array_equal(recording.arrays[port][:, 0], [p[port] for _, p in steps])
    assert client.models.replay("m", recording).identical


def test_a_policy_trains_on_a_recording_of_frames(client, upload):
    """It must learn just what it would from the same pixels in arrays."""
    first = upload(arm()).version
    client.models.update("m", record=True)
    steps = [observe(number) for number in range(6)]
    with client.session("m", "r", timeout=PATIENCE) as session:
        actions = np.float32([[session.step(framed)] for framed, _ in steps])
    training = client.training
    recorded = training.download_recording("m").arrays
    given = {port: np.float32([[p[port]] for _, p in steps]) for port in steps[0][1]}
    (output,) = (port.name for port in client.models.get("m").outputs)
    assert training.compute_gradients("m", recorded).loss < 1e-6 * np.mean(actions**2)

    trained = []
    for arrays in recorded, given:
        dataset = training.upload_dataset({**arrays, output: actions / 2})
        job = training.start(
            "m",
            dataset,
            version=first,
            epochs=3,
            learning_rate=1e-6,
            seed=1,
            publish=True,
        )
        training.wait(job)
        trained.append(client.evaluate("m", given))
    assert_array_equal(*trained)
    assert np.square(trained[0] - actions / 2).sum() < np.square(actions / 2).sum()


def test_a_recording_takes_the_room_of_its_files(serve):
    server = serve()
    files = [encode(picture(seed, 120, 160, grain=4)) for seed in range(8)]
    model = json.loads(mirror((120, 160, 3)))
    model["layers"] = [{"type": "adaptive_pool", "output_size": 1}]
    with reflexd.Client(server.address) as client:
        client.models.upload("m", json.dumps(model).encode())
        client.models.update("m", record=True)
        with client.vector_session("m", 2) as robots:
            for first in range(0, 8, 2):
                robots.step(list(map(Jpeg, files[first : first + 2])))
    server.restart()
    with reflexd.Client(server.address) as client:
        top = client.training.download_recording("m").arrays["top"]
    assert_array_equal(top.reshape(8, 120, 160, 3), list(map(pixels, files)))
    log = [path for path in server.data_dir.glob("experience/**/*") if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in log) < 1.2 * sum(map(len, files))


def history_of_two():
    """Its one action is the frames of both ticks."""
    model = json.loads(mirror((2, *CHW), "float32", observation_history=2))
    model["layers"] = [{"type": "reshape", "shape": [1, -1]}]
    return json.dumps(model).encode()


def expected_histories():
    x = [np.float32(pixels(f)).transpose(2, 0, 1)[::-1].ravel() / 255 for f in JPEGS]
    return [np.concatenate([x[max(i - 1, 0)], x[i]]) for i in range(3)]


def test_a_chunk_session_keeps_a_history_of_frames(server, connect, upload):
    upload(history_of_two())
    session = connect(server.address).chunk_session("m", rate=None, timeout=PATIENCE)
    actions = [session.step(Jpeg(f, bgr=True, range=(0, 1))) for f in JPEGS[:3]]
    assert_array_equal(actions, expected_histories())


@pytest.mark.parametrize("local", [False, True])
def test_the_cpp_client_keeps_one_too(server, upload, unix_socket, tmp_path, local):
    upload(history_of_two())
    for number, file in enumerate([*JPEGS[:3], JPEG[:-9]]):
        (tmp_path / str(number)).write_bytes(file)
    address = f"unix:{unix_socket}" if local else server.address
    *actions, refusal = subprocess.check_output(
        [program("chunk_robot"), "m", "none", "cut"],
        input="".join(f"frame {number}\n" for number in range(4)),
        text=True,
        cwd=tmp_path,
        env=os.environ | {"REFLEXD_SERVER": address},
    ).splitlines()
    assert_array_equal(np.float32([a.split() for a in actions]), expected_histories())
    assert "truncated" in refusal


def test_reflexctl_steps_on_image_files(server, client, upload, tmp_path):
    upload(arm())
    (path := tmp_path / "a frame.png").write_bytes(PNG)
    words = ["step", "m", "--reset", "--bgr", f"top=@{path}", "joints=1,2"]
    refused = server.ctl(*words, f"wrist=@{path}", check=False)
    assert "--range 0,1" in refused.stderr
    printed = server.ctl(*words, f"wrist=@{path}", "--range=0,255").stdout
    x = pixels(PNG)[..., ::-1]
    plain = {"top": x, "joints": [1, 2], "wrist": x.transpose(2, 0, 1)}
    assert_array_equal(np.float32(printed.split()[-2:]), client.evaluate("m", plain)[0])
