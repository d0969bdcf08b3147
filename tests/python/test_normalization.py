"""Normalization never changes a policy by surprise."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import reflexd
from export_runtimes import run_onnx
from harness import CARTPOLE, corpus, program, run, wait_for
from reflexd import v1

MEAN = np.array([1.0, -2.0, 30.0])
STDDEV = np.array([0.5, 1.0, 4.0])
WEIGHTS = np.array([[1.0, -0.5, 0.7], [0.3, 0.9, -1.1]])
STANDARDIZE = {
    "name": "norm",
    "type": "standardize",
    "parameters": {"mean": MEAN.tolist(), "precision": (1 / STDDEV).tolist()},
}
DENSE = {
    "type": "dense",
    "out": 2,
    "parameters": {"weights": WEIGHTS.tolist(), "bias": [0, 0]},
}
AUTOMATIC = ("gather-statistics=true", "apply-every-rows=200")


def description(*layers):
    inputs = [{"name": "obs", "shape": [3]}]
    return json.dumps({"inputs": inputs, "seed": 1, "layers": layers}).encode()


LINEAR = description(STANDARDIZE, DENSE)


def linear_actions(rows, mean=MEAN, stddev=STDDEV):
    return (rows - np.array(mean)) / np.array(stddev) @ WEIGHTS.T


def relative_shift(before, after):
    return (np.sqrt(((after - before) ** 2).mean(0)) / before.std(0)).max()


class Fleet:
    """Robots that step one model of one server."""

    def __init__(self, server, model, seed=0):
        self.server, self.model = server, model
        self.random = np.random.default_rng(seed)
        self.prefix = f"robot-{seed}-"
        self.steps = {}

    def healthy(self, *shape, offset=0.0):
        noise = self.random.normal(offset, 1, (*shape, 3))
        return (MEAN + STDDEV * noise).astype(np.float32)

    def run(self, rows, first_robot=0):
        """Steps through rows [steps, robots, features]."""
        ids = [self.prefix + str(first_robot + i) for i in range(rows.shape[1])]
        with self.server.inference() as stub:
            for step in rows:
                request = v1.EvaluateStepRequest(
                    model=self.model,
                    sessions=ids,
                    steps=[self.steps.get(each, 0) for each in ids],
                    inputs=[v1.Tensor(values=step.ravel())],
                )
                stub.EvaluateStep(request)
                self.steps.update({each: self.steps.get(each, 0) + 1 for each in ids})

    def show(self):
        return json.loads(
            self.server.ctl("normalization", "show", self.model, "--json").stdout
        )

    def run_until_decided(self, rows):
        """Steps, and waits for the automatic update to be made or held."""
        before = self.show()["revision"]
        self.run(rows)

        def decided():
            now = self.show()
            return (now["revision"] != before or is_held(now)) and now

        return wait_for("an automatic update", decided)


def is_held(shown):
    return any("held: it would" in notice for notice in shown.get("notices", []))


@pytest.fixture
def name(request):
    return "".join(c if c.isalnum() else "-" for c in request.node.name)[-60:].strip(
        "-"
    )


@pytest.fixture
def fleet(server, client, name):
    client.models.upload(name, LINEAR)
    return Fleet(server, name)


def update_automatically(fleet, prior, rows):
    """One automatic update from all of `rows`, which a function steps through."""
    settings = ("gather-statistics=true", f"gather-prior-count={prior}")
    fleet.server.ctl("set", fleet.model, *settings)
    rows()
    fleet.server.ctl("set", fleet.model, "apply-every-rows=1")
    return wait_for(
        "an automatic update", lambda: (now := fleet.show())["revision"] != "0" and now
    )


@pytest.mark.parametrize("reading", [65535, 4294967295])
def test_one_wild_reading_is_counted_and_left_out(fleet, reading):
    rows = fleet.healthy(50, 4)
    rows[20, 1, 0] = reading
    shown = update_automatically(fleet, 1e6, lambda: fleet.run(rows))
    assert_allclose(shown["stddev"], STDDEV, rtol=1e-3)
    assert_allclose(shown["mean"], MEAN, rtol=1e-3)
    assert shown["count"] == 1e6 + 200
    assert shown["outliers"] == ["1", "0", "0"]
    labels = f'{{model="{fleet.model}",version="1",layer="norm"}}'
    assert fleet.server.metric("reflexd_normalization_outliers_total" + labels) == 1


def test_a_broken_sensor_holds_only_its_own_feature(fleet):
    rows = fleet.healthy(100, 4, offset=0.3)
    rows[:, 2, 1] = 65535
    shown = update_automatically(fleet, 4000, lambda: fleet.run(rows))
    assert (shown["mean"][1], shown["stddev"][1]) == (MEAN[1], STDDEV[1])
    pooled = (4000 * MEAN + rows.sum((0, 1), dtype=float)) / 4400
    assert_allclose(np.take(shown["mean"], [0, 2]), pooled[[0, 2]], rtol=1e-6)
    assert "feature 1, with many outliers" in shown["notices"][0]


def test_one_busy_robot_does_not_outweigh_the_others(fleet):
    def rows():
        fleet.run(fleet.healthy(25, 3))
        fleet.run(fleet.healthy(500, 1, offset=5), first_robot=3)

    shown = update_automatically(fleet, 1000, rows)
    assert shown["count"] < 1000 + 5 * 25
    assert_allclose((shown["mean"] - MEAN) / STDDEV, 0, atol=0.1)
    assert_allclose(shown["stddev"], STDDEV, rtol=0.05)


def test_healthy_rows_are_pooled_automatically(fleet):
    rows = fleet.healthy(10, 40, offset=0.2)
    shown = update_automatically(fleet, 4000, lambda: fleet.run(rows))
    seen = rows.reshape(-1, 3).astype(float)
    mean = (4000 * MEAN + seen.sum(0)) / 4400
    squares = 3999 * STDDEV**2 + 4000 * (MEAN - mean) ** 2 + ((seen - mean) ** 2).sum(0)
    assert_allclose(shown["mean"], mean, rtol=1e-6)
    assert_allclose(shown["stddev"], np.sqrt(squares / 4399), rtol=1e-6)
    after = linear_actions(seen, shown["mean"], shown["stddev"])
    assert shown["action_shift"]["relative"] == pytest.approx(
        relative_shift(linear_actions(seen), after), rel=1e-3
    )
    assert fleet.server.events("normalization_applied")


def drift_until_held(fleet):
    """Feeds shifted rows, checks each update's bounds, and returns the last."""
    probe = fleet.healthy(4000, offset=1.5)
    shown = fleet.show()
    for _ in range(30):
        before = linear_actions(probe, shown["mean"], shown["stddev"])
        shown = fleet.run_until_decided(fleet.healthy(1, 200, offset=1.5))
        after = linear_actions(probe, shown["mean"], shown["stddev"])
        assert relative_shift(before, after) < 0.15
        assert relative_shift(linear_actions(probe), after) < 0.3
        if is_held(shown):
            assert relative_shift(linear_actions(probe), after) > 0.15
            return shown
    pytest.fail("the automatic updates never reached their bound")


def test_automatic_updates_are_bounded_until_a_person_chooses(serve, tmp_path):
    (tmp_path / "m.json").write_bytes(LINEAR)
    options = ",".join([*AUTOMATIC, "gather-prior-count=0"])
    server = serve(f"--model=m={tmp_path / 'm.json'}", f"--model-option=m:{options}")
    drift_until_held(Fleet(server, "m"))
    assert server.events("normalization_held")
    server.restart()
    fleet = Fleet(server, "m", seed=1)
    drift_until_held(fleet)

    # The rows that were held back are still there for a person to apply.
    server.ctl("normalization", "update", "m", "--gathered", "--prior-count", "0")
    chosen = fleet.show()
    assert_allclose((chosen["mean"] - MEAN) / STDDEV, 1.5, atol=0.3)
    assert "automatic_shift" not in chosen
    fleet.run(fleet.healthy(1, 200, offset=1.5))
    wait_for("an automatic update", lambda: "automatic_shift" in fleet.show())


def test_replicas_share_one_bound(serve, database, tmp_path):
    (tmp_path / "m.json").write_bytes(LINEAR)
    options = ",".join([*AUTOMATIC, "gather-prior-count=0"])
    flags = ("--store", database.create(), "--drain=0s")
    first = serve(
        *flags, f"--model=m={tmp_path / 'm.json'}", f"--model-option=m:{options}"
    )
    drift_until_held(Fleet(first, "m"))
    drift_until_held(Fleet(serve(*flags), "m", seed=1))


def test_a_real_policy_that_stands_still_keeps_its_actions(server, client, name):
    client.models.upload(name, corpus("onnx/playground_go1_tf2onnx/model.onnx"))
    trained = client.models.get_normalization(name)
    mean, stddev = np.array(trained.mean), np.array(trained.stddev)
    noise = np.random.default_rng(0).normal(size=(2, 200, 48))
    standing, walking = mean + stddev * (0.3 + 0.2 * noise[0]), mean + stddev * noise[1]
    before = [client.evaluate(name, rows) for rows in (standing, walking)]
    fleet = Fleet(server, name)
    update_automatically(fleet, 0, lambda: fleet.run(standing.reshape(50, 4, 48)))
    for rows, actions in zip((standing, walking), before, strict=True):
        assert 0 < relative_shift(actions, client.evaluate(name, rows)) < 0.15


def test_a_dry_run_says_what_the_update_then_does(fleet, client, name, tmp_path):
    recent = fleet.healthy(10, 20)
    fleet.run(recent)
    recent = recent.reshape(-1, 3)
    samples = fleet.healthy(100, offset=3) * 2
    before = linear_actions(recent)
    after = linear_actions(recent, samples.mean(0), samples.std(0, ddof=1))

    np.save(tmp_path / "samples.npy", samples)
    words = ("normalization", "update", name, tmp_path / "samples.npy")
    said = fleet.server.ctl(*words, "--prior-count", "0", "--dry-run").stdout
    assert said.splitlines()[1].startswith(
        f"it would move the actions by {relative_shift(before, after):.3g} of"
    )
    tried = client.models.update_normalization(
        name, samples, prior_count=0, dry_run=True
    )
    assert (tried.dry_run, tried.revision, tried.action_shift.rows) == (True, 0, 200)
    assert tried.action_shift.largest == pytest.approx(abs(after - before).max(), 1e-4)
    assert_allclose(client.evaluate(name, recent), before, atol=1e-5)

    applied = client.models.update_normalization(name, samples, prior_count=0)
    assert (applied.revision, applied.action_shift) == (1, tried.action_shift)
    assert_allclose(client.evaluate(name, recent), after, atol=1e-4)

    back = client.models.rollback_normalization(name, 0, dry_run=True)
    assert back.action_shift.rows == 200
    assert back.action_shift.relative > 1
    assert client.models.get_normalization(name).revision == 1


def test_an_update_without_recent_steps_is_applied(fleet, client, name):
    samples = fleet.healthy(100, offset=50)
    applied = client.models.update_normalization(name, samples, prior_count=0)
    assert applied.action_shift.rows == 0
    assert_allclose(applied.mean, samples.mean(0), rtol=1e-5)


def test_a_dry_run_and_a_repeated_request_keep_what_was_gathered(fleet, client, name):
    def update(**options):
        return client.models.update_normalization(
            name, gathered=True, prior_count=0, **options
        )

    fleet.server.ctl("set", name, "gather-statistics=true")
    fleet.run(fleet.healthy(2, 5))
    assert update(dry_run=True).count == update(request_id=name).count == 10
    fleet.run(fleet.healthy(1, 5))
    assert update(request_id=name).count == 10
    assert client.models.get_normalization(name).gathered.count == 5


def test_a_recurrent_policy_is_tried_on_whole_runs(server, client, name):
    client.models.upload(name, CARTPOLE)
    episode = np.random.default_rng(0).normal(0, 0.1, (30, 1, 2)).astype(np.float32)
    Fleet(server, name).run(episode)
    before = client.evaluate(name, episode)[:, 0]
    shift = client.models.update_normalization(name, episode, prior_count=20)
    after = client.evaluate(name, episode)[:, 0]
    assert shift.action_shift.rows == 30
    assert shift.action_shift.relative == pytest.approx(
        relative_shift(before, after), rel=1e-3
    )


@pytest.mark.parametrize("first", [[], [{"type": "activation", "function": "abs"}]])
def test_show_gives_drift_and_outliers_by_default(server, client, name, first):
    client.models.upload(name, description(*first, STANDARDIZE, DENSE))
    fleet = Fleet(server, name)
    rows = fleet.healthy(10, 20, offset=1)
    rows[3, 3, 2] = 1e6
    fleet.run(rows)
    seen = ((abs(rows) if first else rows) - MEAN) / STDDEV
    shown = fleet.show()
    assert shown["outliers"] == ["0", "0", "1"]
    assert_allclose(shown["drift"], seen.mean((0, 1), where=seen < 10), rtol=1e-4)
    assert "DRIFT  OUTLIERS" in server.ctl("normalization", "show", name).stdout


def test_the_sample_is_bounded_and_follows_the_fleet(fleet):
    fleet.run(fleet.healthy(1, 2000))
    fleet.run(fleet.healthy(15, 2000, offset=3))
    shown = fleet.show()
    assert shown["recent_rows"] == "512"
    assert_allclose(shown["drift"], 3, atol=0.3)


def fault_case(stem):
    case = json.loads(corpus(f"faults/{stem}.json").read_text())
    (inputs,) = case["inputs"].values()
    return case, np.reshape(inputs["data"], inputs["shape"])


def test_an_update_keeps_the_epsilon_of_pytorch(client, name):
    case, inputs = fault_case("epsilon")
    update = case["update"]
    samples = np.random.default_rng(update["seed"]).normal(
        update["mean"], update["stddev"], (update["rows"], 3)
    )
    client.models.upload(name, corpus("faults/epsilon.onnx"))
    client.models.update_normalization(name, samples, prior_count=0)
    assert_allclose(
        client.evaluate(name, inputs).ravel(),
        case["outputs_after_update"]["action"]["data"],
        atol=case["atol_after_update"],
    )


def onnx_policy(nodes):
    """`nodes` make z of x and d = x - mean, and a dense layer follows."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        policy (float[N,3] x) => (float[N,3] y)
        <float[3] mean = {{1, 2, 3}}, float[3] std = {{2, 1, 0}},
         float[3] var = {{4, 1, 0}}, float[3] folded = {{2.01, 1.01, 0.01}},
         float[3] max = {{5, 4, 4}}, float eps = {{0.01}}, float zero = {{0}},
         float half = {{0.5}}, float one = {{1}},
         float[3,3] w = {{1, 0, 0, 0, 1, 0, 0, 0, 1}}>
        {{ d = Sub(x, mean) {nodes} y = MatMul(z, w) }}""")
    return model.SerializeToString()


SPELLINGS = {
    "stddev": ("s = Add(std, eps) z = Div(d, s)", lambda s: s + 0.01),
    "variance": (
        "v = Add(eps, var) s = Sqrt(v) z = Div(d, s)",
        lambda s: np.sqrt(s**2 + 0.01),
    ),
    "rsqrt": (
        "v = Add(var, eps) s = Sqrt(v) p = Reciprocal(s) z = Mul(d, p)",
        lambda s: np.sqrt(s**2 + 0.01),
    ),
    "clamp": ("s = Clip(std, eps) z = Div(d, s)", lambda s: np.maximum(s, 0.01)),
    "folded": (
        "z = Div(d, folded)",
        lambda s: np.maximum(s, np.array([2.01, 1.01, 0.01]) / 2.9),
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_epsilon_survives_every_format(server, client, name, spelling, tmp_path):
    nodes, divisor = SPELLINGS[spelling]
    samples = np.random.default_rng(0).normal(0, [3, 1e-3, 1e-5], (500, 3))
    rows = samples[:4] + 1e-3
    expected = (rows - samples.mean(0)) / divisor(samples.std(0, ddof=1))
    client.models.upload(name, onnx_policy(nodes))
    for form in ("native", "json", "onnx", "rltools", None):
        # Each update starts from the last one's, so no floor may slip either.
        client.models.update_normalization(name, samples, prior_count=0)
        assert_allclose(client.evaluate(name, rows), expected, rtol=1e-4, atol=1e-6)
        if form is None:
            break
        path = tmp_path / f"policy.{form}"
        server.ctl("download", name, "--format", form, "-o", path)
        if form == "onnx":
            (actions,) = run_onnx(path, {"x": rows[None].astype("f4")}).values()
            assert_allclose(actions[0], expected, rtol=1e-4, atol=1e-6)
        assert client.models.upload(name, path, allow_port_change=True).active


def test_an_epsilon_changes_no_digest_and_is_checked(client, name, tmp_path):
    digests = set()
    for options in ({}, {"epsilon": 0.01}, {"folded_epsilon": True}):
        client.models.upload(name, description(STANDARDIZE | options, DENSE))
        digests.add(client.models.get(name).weights_digest)
    assert len(digests) == 1
    for options in ({"epsilon": -1}, {"min_divisor": [1, 2]}):
        (tmp_path / "m.json").write_bytes(description(STANDARDIZE | options))
        result = run(program("reflexctl"), "inspect", tmp_path / "m.json", check=False)
        assert result.returncode == 1
        assert next(iter(options)) in result.stderr


def test_min_max_scaling_is_no_standardizer(server, client, name):
    case, inputs = fault_case("min_max")
    client.models.upload(name, corpus("faults/min_max.onnx"))
    samples = np.random.default_rng(0).uniform(inputs[0, 0], inputs[0, 2], (1000, 2))
    with pytest.raises(reflexd.FailedPreconditionError, match="min-max"):
        client.models.update_normalization(name, samples, prior_count=100)
    refused = server.ctl("set", name, "gather-statistics=true", check=False)
    assert "min-max" in refused.stderr
    assert_allclose(
        client.evaluate(name, inputs).ravel(),
        case["outputs"]["action"]["data"],
        atol=case["atol"],
    )


MIDDLE = "r = Sub(max, mean) t = Add(max, mean) c = Mul(t, half) e = Sub(x, c)"


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Sub(max, mean) z = Div(d, r)",
        "r = Sub(max, mean) s = Add(r, eps) z = Div(d, s)",
        "u = Div(d, folded) z = Sub(u, half)",
        "u = Div(d, folded) z = Clip(u, zero, one)",
        f"{MIDDLE} h = Mul(r, half) z = Div(e, h)",
        f"{MIDDLE} two = Add(one, one) s = Div(two, r) z = Mul(e, s)",
        "r = Sub(var, std) q = Equal(r, zero) s = Where(q, one, r) "
        "e = Sub(x, std) z = Div(e, s)",
        "u = Div(d, folded) v = Mul(u, max) z = Add(v, var)",
        "u = Div(d, folded) v = Add(u, u) z = Sub(v, one)",
    ],
    ids=[
        "range",
        "range-epsilon",
        "centred",
        "clipped",
        "half-range",
        "inverse-range",
        "guarded-range",
        "range-for-each-feature",
        "doubled",
    ],
)
def test_other_spellings_of_a_range_are_not_updated(client, name, nodes):
    client.models.upload(name, onnx_policy(nodes))
    with pytest.raises(reflexd.FailedPreconditionError, match="standardize"):
        client.models.update_normalization(name, np.eye(3), prior_count=0)


def test_a_variance_that_is_a_difference_is_no_range(client, name):
    nodes = (
        "m = Mul(mean, mean) t = Add(m, max) v = Sub(t, m) s = Sqrt(v) z = Div(d, s)"
    )
    client.models.upload(name, onnx_policy(nodes))
    reply = client.models.update_normalization(name, np.eye(3), prior_count=0)
    assert_allclose(reply.mean, np.eye(3).mean(0), rtol=1e-6)


@pytest.fixture
def recorded(server, client, name, tmp_path):
    """A recording of episodes of 6, 3, 2 and 4 steps, and those episodes."""
    client.models.upload(name, CARTPOLE)
    server.ctl("set", name, "record-rows=100")
    random = np.random.default_rng(0)
    episodes = [random.normal(-1, 0.01, (n, 1, 2)).astype("f4") for n in (6, 3, 2, 4)]
    for robot, episode in enumerate(episodes):
        Fleet(server, name).run(episode, first_robot=robot)
    path = tmp_path / "recording.npz"
    server.ctl("recording", name, "-o", path)
    arrays = dict(np.load(path))
    assert not arrays["mask"].all()
    assert arrays["resets"][1:].any()
    return path, arrays, episodes


def test_an_update_leaves_out_the_padding(server, client, name, recorded):
    path, arrays, episodes = recorded
    rows = np.concatenate(episodes)[:, 0]
    for choice in (["--array", "observation"], []):
        words = ("normalization", "update", name, path, "--prior-count", "0")
        reply = json.loads(server.ctl(*words, *choice, "--json").stdout)
        assert reply["count"] == len(rows)
        assert_allclose(reply["stddev"], rows.std(0, ddof=1), rtol=1e-4)
    reply = client.models.update_normalization(name, arrays, prior_count=0)
    assert_allclose(reply.stddev, rows.std(0, ddof=1), rtol=1e-4)

    np.savez(path, **arrays | {"mask": arrays["mask"].T})
    assert "leading axes" in server.ctl(*words, check=False).stderr
    with pytest.raises(ValueError, match="for each row"):
        client.models.update_normalization(name, dict(np.load(path)))


def test_an_analysis_honours_the_mask_and_the_resets(server, client, name, recorded):
    path, arrays, episodes = recorded
    actions = arrays["force"][arrays["mask"]]
    np.savez(path, **arrays | {"force": arrays["force"] + 2})
    reply = json.loads(server.ctl("analyze", name, "--data", path, "--json").stdout)
    summary = reply["layers"][-1]["outputs"][0]["summary"]
    assert int(summary["count"]) == len(actions)
    assert summary["mean"] == pytest.approx(actions.mean(), rel=1e-4)
    assert reply["loss"] == pytest.approx(4, rel=1e-4)

    # The gradient is the mean of the episodes', each analyzed alone.
    def gradient(inputs, targets):
        reply = client.models.analyze(
            name, inputs, targets=targets, layers="memory", return_values=True
        )
        return np.array(reply.layers[0].parameters[0].gradient.values)

    alone = [len(x) * gradient(x, client.evaluate(name, x) + 2) for x in episodes]
    inputs = {key: arrays[key] for key in ("observation", "mask", "resets")}
    assert_allclose(
        gradient(inputs, arrays["force"] + 2),
        sum(alone) / len(actions),
        rtol=1e-3,
        atol=1e-3,
    )
    with pytest.raises(reflexd.InvalidArgumentError, match="no rows"):
        client.models.analyze(name, inputs | {"mask": 0 * inputs["mask"]})


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (description(DENSE), ["gather-statistics=true"], "no standardize layer"),
        (description(DENSE), ["apply-every-rows=9"], "no standardize layer"),
        (
            description({"type": "dense", "out": 3}, STANDARDIZE),
            ["gather-statistics=true"],
            "reads an input directly",
        ),
        (LINEAR, AUTOMATIC, "gather-prior-count"),
        (
            LINEAR,
            ["gather-statistics=false", "apply-every-rows=9", "gather-prior-count=9"],
            "gathering is off",
        ),
    ],
    ids=["plain", "plain-automatic", "indirect", "no-prior", "off"],
)
def test_a_useless_setting_is_refused(
    server, client, name, model, settings, cause, tmp_path
):
    path = tmp_path / "m.json"
    path.write_bytes(model)
    flags = [word for setting in settings for word in ("--set", setting)]
    assert cause in server.ctl("upload", name, path, *flags, check=False).stderr
    assert client.models.upload(name, model).version == 1
    assert cause in server.ctl("set", name, *settings, check=False).stderr
    assert client.models.get(name).settings == v1.ModelSettings()
    started = run(
        program("reflexd"),
        "--listen=127.0.0.1:0",
        "--metrics-listen=127.0.0.1:0",
        f"--data-dir={tmp_path / 'data'}",
        f"--model=m={path}",
        f"--model-option=m:{','.join(settings)}",
        check=False,
    )
    assert cause in started.stderr


def test_automatic_updates_turn_gathering_on(fleet, client, name):
    fleet.server.ctl("set", name, "apply-every-rows=200", "gather-prior-count=1e4")
    assert client.models.get(name).settings.gather_statistics
    assert fleet.run_until_decided(fleet.healthy(1, 200))["revision"] == "1"
    assert (
        "stay as they are" in client.models.upload(name, description(DENSE)).notices[0]
    )


def test_a_second_prior_count_is_applied(fleet, client, name):
    client.models.update_normalization(name, fleet.healthy(10), prior_count=1e6)
    samples = fleet.healthy(10, offset=2)
    again = client.models.update_normalization(name, samples, prior_count=0)
    assert again.count == 10
    assert_allclose(again.mean, samples.mean(0), rtol=1e-6)

    # The setting's is applied once for each value.
    fleet.server.ctl("set", name, "gather-statistics=true", "apply-every-rows=40")
    for prior, count in ((5e4, 50040), (5e4, 50080), (7e4, 70040)):
        fleet.server.ctl("set", name, f"gather-prior-count={prior}")
        assert fleet.run_until_decided(fleet.healthy(1, 40, offset=2))["count"] == count


def test_a_job_applies_its_prior_count_once(fleet, client, name):
    client.models.update_normalization(name, fleet.healthy(10), prior_count=1e6)
    data = {"obs": fleet.healthy(8), "output": np.zeros((8, 2))}
    job = client.training.train(
        name,
        data,
        epochs=3,
        batch_size=8,
        accumulate_statistics="pooled",
        prior_count=100,
    )
    client.training.publish(job)
    assert client.models.get_normalization(name, version=2).count == 100 + 3 * 8


def test_a_camera_keeps_few_frames(server, client, name):
    layers = [
        {"type": "standardize"},
        {"type": "reduce", "method": "mean", "axes": [0, 1]},
    ]
    model = {"inputs": [{"shape": [400, 640, 3]}], "seed": 1, "layers": layers}
    client.models.upload(name, json.dumps(model).encode())
    with client.session(name) as camera:
        for _ in range(12):
            camera.step(np.ones((400, 640, 3), np.float32))
    # Ten frames of 3 MB fit in the limit of 32 MiB.
    assert client.models.get_normalization(name).recent_rows == 10


def test_an_unchanged_flag_gathers_nothing_for_a_later_upload(serve, tmp_path):
    (tmp_path / "m.json").write_bytes(LINEAR)
    options = "--model-option=m:apply-every-rows=200,gather-prior-count=1000"
    server = serve(f"--model=m={tmp_path / 'm.json'}", options)
    with reflexd.Client(server.address, retry_for=60) as client:
        client.models.delete("m")
        client.models.upload("m", description(DENSE))
        server.restart()
        assert client.models.get("m").settings.apply_every_rows == 0


def test_automatic_updates_do_not_undo_a_rollback(fleet, client, name):
    update_automatically(fleet, 0, lambda: fleet.run(fleet.healthy(1, 200, offset=1.5)))
    client.models.update(name, apply_every_rows=200)
    rolled_back = client.models.rollback_normalization(name, 0).revision
    fleet.run(fleet.healthy(2, 200, offset=1.5))
    # Another model's update shows that the upkeep has come by since.
    client.models.upload(name + "-later", LINEAR)
    later = Fleet(fleet.server, name + "-later")
    update_automatically(later, 0, lambda: later.run(later.healthy(1, 200)))
    shown = client.models.get_normalization(name)
    assert shown.revision == rolled_back
    assert any("Since the rollback" in notice for notice in shown.notices)
    client.models.update(name, apply_every_rows=200)
    wait_for("an update", lambda: int(fleet.show()["revision"]) > rolled_back)


def test_a_job_does_not_renew_the_bound_on_automatic_updates(fleet, client, name):
    client.models.update(name, apply_every_rows=200, gather_prior_count=0)
    drift_until_held(fleet)
    data = {"obs": fleet.healthy(8), "output": np.zeros((8, 2))}
    job = client.training.train(name, data, learning_rate=1e-12, publish=True)
    client.models.activate(name, job.published[0].version)
    drift_until_held(fleet)


def test_the_same_period_is_refused_while_gathering_is_off(fleet, client, name):
    client.models.update(name, apply_every_rows=200, gather_prior_count=0)
    client.models.update(name, gather_statistics=False)
    with pytest.raises(reflexd.FailedPreconditionError, match="gathering is off"):
        client.models.update(name, apply_every_rows=200)


def test_a_mask_counts_also_when_columns_are_chosen(fleet, client, name, tmp_path):
    rows = fleet.healthy(20)
    table = np.zeros((30, 7))
    table[:20, 1:] = np.c_[rows, np.ones(20), linear_actions(rows)]
    table[20:, 5:] = 1000
    path = tmp_path / "padded.csv"
    np.savetxt(path, table, delimiter=",", header="time,a,b,c,mask,y,z", comments="")

    def ctl(*words):
        return json.loads(fleet.server.ctl(*words, "--json").stdout)

    analysis = ctl("analyze", name, "--data", path, "--columns=a,b,c")
    summary = analysis["layers"][-1]["outputs"][0]["summary"]
    assert summary["mean"] == pytest.approx(linear_actions(rows).mean(), abs=1e-4)
    fleet.server.ctl("train", name, "--data", path, "--columns=a,b,c,y,z", "--epochs=1")
    assert client.training.list(name)[0].progress.loss < 0.01
    update = ctl(
        "normalization", "update", name, path, "--columns=2-4", "--prior-count=0"
    )
    assert update["count"] == 20
    assert_allclose(update["mean"], rows.mean(0), rtol=1e-5)
