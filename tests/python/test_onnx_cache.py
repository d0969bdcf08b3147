"""Caches that grow with each step, against ONNX Runtime fed its own presents."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import reflexd
from harness import PATIENCE, ROOT, emulated_gpu, reflexctl
from onnx_text import model_of, runtime_of
from reflexd import v1

EXPORTS = ROOT / "tests/data/onnx/caches"
POSITIONS = 12  # In the exports' tables.
GPT = EXPORTS / "traced_gpt.onnx"

_names = (f"m{i}" for i in itertools.count())


@pytest.fixture(scope="module")
def server(serve_module):
    return serve_module()


@pytest.fixture(scope="module")
def client(server):
    with reflexd.Client(server.address) as connected:
        yield connected


def upload(client, file, tokens=1, **options):
    if tokens != 1:
        options["dimensions"] = [{"name": "tokens", "length": tokens}]
    name = next(_names)
    client.models.upload(name, file, onnx=v1.OnnxOptions(**options))
    return name


def notices(client, model):
    return "\n".join(client.models.get(model).notices)


class Reference:
    """One robot in ONNX Runtime. The file's outputs after its first are presents."""

    def __init__(self, file, tokens=1):
        self.runtime = runtime_of(file if isinstance(file, bytes) else str(file))
        self.ports = self.runtime.get_inputs()
        self.caches = self.ports[1 - len(self.runtime.get_outputs()) :]
        self.tokens = tokens
        self.reset()

    def shape(self, port, **lengths):
        return [lengths.get(n, 1) if isinstance(n, str) else n for n in port.shape]

    def reset(self):
        self.seen = 0
        self.past = {
            port.name: np.zeros(self.shape(port, past=0), kind(port))
            for port in self.caches
        }

    def step(self, random):
        """Random inputs, and the action for them."""
        feed = {}
        self.seen += self.tokens
        for port in self.ports[: -len(self.caches)]:
            shape = self.shape(port, tokens=self.tokens, total=self.seen)
            feed[port.name] = {
                "attention_mask": np.ones(shape),
                "input_ids": random.integers(POSITIONS, size=shape),
            }.get(port.name, random.normal(size=shape) * 2).astype(kind(port))
        action, *present = self.runtime.run(None, feed | self.past)
        self.past = dict(zip(self.past, present, strict=True))
        return feed, action


def kind(port):
    return np.float32 if "float" in port.type else np.int64


def rows_of(info, feeds):
    return {
        port.name: np.reshape([feed[port.name] for feed in feeds], (-1, *port.shape))
        for port in info.inputs
    }


def check_robots(client, model, file, steps, tokens=1):
    """Three robots of different ages share each batch, and one takes `steps`."""
    info = client.models.get(model)
    random = np.random.default_rng(2)
    robots = [Reference(file, tokens) for _ in range(3)]
    assert len(info.outputs) == 1
    with client.vector_session(model, len(robots), timeout=PATIENCE) as fleet:
        for step in range(steps):
            resets = np.array([False, step == 1, step % 3 == 2])
            fleet.reset(resets)
            for robot in itertools.compress(robots, resets):
                robot.reset()
            feeds, actions = zip(*(r.step(random) for r in robots), strict=True)
            served = fleet.step(rows_of(info, feeds))
            assert_allclose(
                served.ravel(), np.ravel(actions), 1e-4, 2e-5, err_msg=f"step {step}"
            )


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("exporter", ["traced", "dynamo"])
@pytest.mark.parametrize(
    "name", ["gpt", "sdpa", "grouped", "window", "embeddings", "stacked", "llama"]
)
def test_pytorch_exports(client, name, exporter, tokens):
    file = EXPORTS / f"{exporter}_{name}.onnx"
    model = upload(client, file, tokens, cache_length=POSITIONS)
    steps = 20 if name == "window" else POSITIONS // tokens
    check_robots(client, model, file, steps, tokens)


def cached(body, present="present = Concat<axis = 1>(past, x)", opset=20):
    """A policy on `x` and `past`, whose `body` makes `y`. `n` is the past's length."""
    return model_of(
        f"""(float[batch, tokens, 4] x, float[batch, past, 4] past)
        => (float[] y, float[] present)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}},
         int64[1] last = {{-1}}, int64[1] back = {{-5}}, int64[1] end = {{999}},
         int64[1] start = {{-999}}, int64[2] flat = {{1, -1}}> {{
          shape = Shape(past)
          n = Gather(shape, one)
          {present}
          {body}
        }}""",
        opset,
    )


# Tells the places along the cache apart, so that their order counts.
WEIGH = "c = CumSum(z, one) s = Sin(c) y = ReduceSum(s, one)"
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]
OPERATORS = {
    **{kind: f"y = Reduce{kind}(present, one)" for kind in REDUCTIONS},
    "mean of all": "y = ReduceMean(present)",
    "argmax": "i = ArgMax<axis = 1>(present) y = Cast<to = 1>(i)",
    "argmin": "e = Exp(present) i = ArgMin<axis = 1>(e) y = Cast<to = 1>(i)",
    "sum of the past": "e = Exp(past) s = ReduceSum(e, one) y = Add(s, x)",
    "infinite padding": "a = Abs(past) l = Log(a) s = ReduceSum(l, one) y = Add(s, x)",
    "log softmax": f"z = LogSoftmax<axis = 1>(present) {WEIGH}",
    "hardmax": f"z = Hardmax<axis = 1>(present) {WEIGH}",
    "reversed sum": f"z = CumSum<reverse = 1, exclusive = 1>(present, one) {WEIGH}",
    "reversed": f"z = Slice(present, last, start, one, last) {WEIGH}",
    "every other": f"z = Slice(present, back, end, one, two) {WEIGH}",
    "three parts": f"z = Concat<axis = 1>(past, w(1,2,4), present, x) {WEIGH}",
    "newest first": f"z = Concat<axis = 1>(x, past) {WEIGH}",
    "features": f"z = Concat<axis = 2>(present, present) {WEIGH}",
    "split": """s1 = Shape<start = 1, end = 2>(x) sizes = Concat<axis = 0>(s1, n)
        a, z = Split<axis = 1>(present, sizes) t = ReduceSum(z, one) y = Mul(a, t)""",
    "split that ends empty": """t = Concat<axis = 1>(x, x, x, x, x, x)
        all = Shape<start = 1, end = 2>(t) rest = Sub(all, n)
        sizes = Concat<axis = 0>(n, rest) a, z = Split<axis = 1>(t, sizes)
        s = ReduceSum(z, one) y = Add(s, x)""",
    "flattened": f"z = Reshape(present, flat) {WEIGH}",
    "tiled": f"r = Concat<axis = 0>(one, one, two) z = Tile(present, r) {WEIGH}",
    "padded": f"p = Concat<axis = 0>(one, two) z = Pad(present, p, , two) {WEIGH}",
    "newest": "y = Gather<axis = 1>(present, last)",
    "chosen": "a = ArgMax<axis = 1>(present) y = Gather<axis = 1>(present, a)",
    "moving slice": "e = Add(n, one) t = Mul(w(20,1,4), x) y = Slice(t, n, e, zero)",
    "recurring constant": """odd = Mod(n, two) t = Gather(w(2,20,4), odd)
        m = ReduceMean(x, one) y = Add(t, m)""",
    "loop after it": """m = ReduceMean(present, one) r = Gather(w(20,4), n)
        count = Constant<value_int = 100>() y = Loop(count, , m) <body = b
        (int64 i, bool go, float[] h) => (bool on, float[] next) {
          on = Identity(go) a = Add(h, r) t = Sigmoid(a) next = Sub(m, t) }>""",
    "length": "y = Cast<to = 1>(n)",
    "empty product": """k = Transpose<perm = [0, 2, 1]>(past) s = MatMul(x, k)
        p = Softmax(s) v = MatMul(p, past) y = Add(v, x)""",
    "square": """m = Squeeze(present, zero) g = Gemm<transB = 1>(m, m) t = Trilu(g)
        h = Tanh(t) y = ReduceMean(h)""",
    "at times broadcast": f"""first = Slice(present, zero, two, one)
        z = Add(first, w(1,2,4)) {WEIGH}""",
}


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_ignore_the_unused_places(client, name, tokens):
    file = cached(OPERATORS[name])
    model = upload(client, file, tokens, cache_length=7 * tokens)
    check_robots(client, model, file, 7, tokens)


SLIDING = {
    "after": "all = Concat<axis = 1>(past, x) present = Slice(all, back, end, one)",
    "before": "cut = Slice(past, back, end, one) present = Concat<axis = 1>(cut, x)",
    "sink": """all = Concat<axis = 1>(past, x) sink = Slice(all, zero, one, one)
        rest = Slice(all, one, end, one) near = Slice(rest, back, end, one)
        present = Concat<axis = 1>(sink, near)""",
}


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("name", SLIDING)
def test_a_file_that_drops_old_entries_never_fills(client, name, tokens):
    file = cached(f"z = Identity(present) {WEIGH}", SLIDING[name])
    model = upload(client, file, tokens)
    assert "any number of steps" in notices(client, model)
    check_robots(client, model, file, 20, tokens)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("mask", ["", "mask"])
@pytest.mark.parametrize("causal", [0, 1])
def test_the_operator_attention(client, causal, mask, tokens):
    file = model_of(
        f"""(float[batch, tokens, 8] x,
             float[batch, 2, past, 2] past_key, float[batch, 2, past, 3] past_value)
        => (float[] y, float[] present_key, float[] present_value)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
          k = MatMul(x, w(8,4))
          v = MatMul(x, w(8,6))
          n = Shape<start = 2, end = 3>(past_key)
          t = Shape<start = 1, end = 2>(x)
          total = Add(n, t)
          rows = Slice(w(12,12), n, total, zero)
          mask = Slice(rows, zero, total, one)
          y, present_key, present_value = Attention
            <q_num_heads = 4, kv_num_heads = 2, is_causal = {causal}>
            (x, k, v, {mask}, past_key, past_value)
        }}""",
        23,
    )
    model = upload(client, file, tokens, cache_length=12)
    check_robots(client, model, file, 12 // tokens, tokens)


def test_finds_a_cache_without_telling_names_or_a_batch(client):
    file = model_of("""(float[1, 4] x, float[past, 4] a) => (float[] y, float[] b)
        <int64[1] zero = {0}> { b = Concat<axis = 0>(a, x) y = ReduceMean(b, zero) }""")
    model = upload(client, file, cache_length=5)
    assert "appended to" in notices(client, model)
    check_robots(client, model, file, 5)


def test_the_new_tokens_are_not_taken_for_the_cache(client):
    file = model_of("""(float[1, tokens, 4] x, float[1, past, 4] a)
        => (float[] y, float[] b) <int64[1] one = {1}> {
          b = Concat<axis = 1>(a, x) y = ReduceMean(b, one) }""")
    check_robots(client, upload(client, file, cache_length=5), file, 5)


def test_a_fixed_batch_serves_any_number_of_robots(client):
    def pooled(rows):
        return model_of(f"""(float[{rows}, 1, 4] x, float[{rows}, past, 4] past)
            => (float[] y, float[] present) <int64[1] one = {{1}}> {{
              present = Concat<axis = 1>(past, x) y = ReduceMean(present, one) }}""")

    check_robots(client, upload(client, pooled(8), cache_length=5), pooled(1), 5)


def test_other_state_works_beside_a_cache(client):
    file = model_of("""(float[1, 1, 4] x, float[1, 1, 4] h_in, float[1, past, 4] past)
        => (float[] y, float[] h_out, float[] present) <int64[1] one = {1}> {
          all, h_out = GRU<hidden_size = 4>(x, w(1,12,4), w(1,12,4), , , h_in)
          present = Concat<axis = 1>(past, h_out) y = ReduceMean(present, one) }""")
    check_robots(client, upload(client, file, cache_length=5), file, 5)


def test_lost_memory_beside_a_cache_is_still_refused(client):
    file = model_of("""(float[1, 1, 4] x, float[1, past, 4] past)
        => (float[] y, float[] present) <int64[1] one = {1}> {
          all, h = GRU<hidden_size = 4>(x, w(1,12,4), w(1,12,4), , , w(1,1,4))
          present = Concat<axis = 1>(past, h) y = ReduceMean(present, one) }""")
    with pytest.raises(reflexd.InvalidArgumentError, match="hidden-state"):
        upload(client, file, cache_length=5)
    check_robots(
        client, upload(client, file, cache_length=5, hidden_state="reset"), file, 5
    )


@pytest.mark.parametrize("name", ["traced_gpt", "dynamo_sdpa", "traced_embeddings"])
def test_the_position_table_gives_the_length(client, name):
    file = EXPORTS / f"{name}.onnx"
    model = upload(client, file)
    assert f"holds up to {POSITIONS} entries" in notices(client, model)
    check_robots(client, model, file, POSITIONS)
    with pytest.raises(reflexd.InvalidArgumentError, match=f"at most {POSITIONS}"):
        upload(client, file, cache_length=POSITIONS + 1)


def test_the_default_length_fits_a_session(client):
    pooled = "y = ReduceMean(present, one)"
    assert "up to 1024 entries" in notices(client, upload(client, cached(pooled)))
    wide = model_of(f"""(float[1, 1, 50000] x, float[1, past, 50000] past)
        => (float[] y, float[] present) <int64[1] one = {{1}}> {{
          present = Concat<axis = 1>(past, x) {pooled} }}""")
    assert "up to 20 entries" in notices(client, upload(client, wide))


X = np.random.default_rng(3).normal(size=(POSITIONS, 1, 3)).astype(np.float32)


@pytest.mark.parametrize("length", [1, 5])
def test_a_step_past_the_length_is_refused_and_moves_nothing(client, length):
    model = upload(client, GPT, cache_length=length)
    with client.vector_session(model, 2, timeout=PATIENCE, partial=True) as fleet:
        actions = [fleet.step([x, x])[0] for x in X[:length]]
        full = fleet.states[0]
        for _ in range(2):
            fleet.reset(np.array([False, True]))
            assert_array_equal(fleet.step([X[0], X[0]])[1], actions[0])
            assert f"full after {length} steps" in str(fleet.last.errors[0])
            assert fleet.states[0] == full
    with client.session(model, timeout=PATIENCE) as robot:
        for x in X[:length]:
            robot.step(x)
        with pytest.raises(reflexd.OutOfRangeError, match="reset it.*cache-length"):
            robot.step(X[0])
        robot.reset()
        assert_array_equal([robot.step(x) for x in X[:length]], actions)


def test_tokens_recordings_and_exports_carry_the_cache(client):
    model = upload(client, GPT)
    client.models.update(model, record=True)
    expected = client.evaluate(model, X[:, None])[:, 0]
    with client.session(model, "r", timeout=PATIENCE) as robot:
        actions = [robot.step(x) for x in X[:7]]
        state = robot.state
    client.close_sessions(model, ["r"])
    with client.session(model, "r", timeout=PATIENCE, state=state) as robot:
        actions += [robot.step(x) for x in X[7:]]
    assert_allclose(actions, expected, atol=1e-6)
    recording = client.training.download_recording(model)
    replay = client.models.replay(model, recording)
    assert replay.identical and replay.differences.size == POSITIONS

    for format in "native", "onnx":
        copy = upload(client, client.models.download(model, format=format).data)
        with client.session(copy, timeout=PATIENCE) as robot:
            assert_allclose([robot.step(x) for x in X], expected, atol=1e-5)
            with pytest.raises(reflexd.OutOfRangeError, match="cache is full"):
                robot.step(X[0])


def test_whole_sequences_must_fit_the_cache(client):
    model = upload(client, GPT, cache_length=4)
    x = X[:6, None]
    with pytest.raises(reflexd.OutOfRangeError, match="full after 4 steps"):
        client.evaluate(model, x)
    own = np.concatenate([client.evaluate(model, part) for part in (x[:4], x[4:])])
    batch, steps = {"obs": x, "action": own}, np.arange(6)[:, None]
    with pytest.raises(reflexd.InvalidArgumentError, match="step 4 .* cache-length"):
        client.training.compute_gradients(model, batch)
    for cut in {"resets": steps == 4}, {"mask": steps < 4}:
        assert client.training.compute_gradients(model, batch | cut).loss < 1e-9


def test_ppo_learns_a_policy_with_an_infinite_mask(client):
    model = upload(client, GPT, cache_length=4)
    job = client.learn(
        model, "ppo", 64, steps_per_round=32, action_min=-1, action_max=1
    )
    with client.vector_session(
        model, 4, explore=True, simulated=True, timeout=PATIENCE
    ) as robots:
        for step in range(24):
            actions = robots.step(X[:4]).reshape(4, -1)
            robots.report(-(actions**2).sum(1), terminated=np.full(4, step % 4 == 3))
    assert client.training.wait(job, timeout=PATIENCE).progress.updates > 0


@pytest.mark.parametrize("name", ["traced_gpt", "dynamo_sdpa", "dynamo_embeddings"])
def test_gradients_do_not_depend_on_the_unused_places(client, name):
    batch = {"obs": X[:4, None], "action": X[4:8, None, :, :2]}
    file = EXPORTS / f"{name}.onnx"
    tight, roomy = (
        client.training.compute_gradients(upload(client, file, cache_length=n), batch)
        for n in (4, POSITIONS)
    )
    assert roomy.gradient_norm > 0
    assert_allclose(
        sorted(roomy.gradient_norms.values()),
        sorted(tight.gradient_norms.values()),
        1e-4,
        1e-6,
    )


def test_on_the_emulated_gpu(serve):
    with reflexd.Client(serve("--device=cuda", env=emulated_gpu()).address) as gpu:
        model = upload(gpu, GPT, cache_length=4)
        check_robots(gpu, model, GPT, 4)
        with gpu.session(model, timeout=PATIENCE) as robot:
            for x in X[:4]:
                robot.step(x)
            with pytest.raises(reflexd.OutOfRangeError, match="cache is full"):
                robot.step(X[0])


def test_reflexctl_sets_and_shows_the_length(server):
    server.ctl("upload", "walk", GPT, "--cache-length", 6)
    assert "holds up to 6 entries" in server.ctl("describe", "walk").stdout
    assert "up to 7 entries" in reflexctl("inspect", GPT, "--cache-length", 7).stdout


BRANCH = """long = Greater(n, zero) y = If(long) <
    then_branch = a () => (float[] p) { p = Relu(x) },
    else_branch = b () => (float[] q) { q = Tanh(x) }>"""
LOOP = """count = Squeeze(two) y = Loop(count, , x) <body = b
    (int64 i, bool go, float[] h) => (bool on, float[] next) {
      on = Identity(go) m = ReduceMean(present, one) next = Add(h, m) }>"""
REFUSED = {
    "y, i = TopK<axis = 1>(present, one)": r"\(TopK\): it is not supported on what",
    "y = Relu(present)": "output 'y' has shape .* newest entries",
    f"t = Transpose<perm = [0, 2, 1]>(present) z = Reshape(t, flat) {WEIGH}": "merges",
    f"z = LayerNormalization<axis = 1>(present, w(4)) {WEIGH}": "normalizes over",
    f"p = Concat<axis = 0>(one, last) z = Pad(present, p, , one) {WEIGH}": "pads along",
    f"r = Concat<axis = 0>(one, two, one) z = Tile(present, r) {WEIGH}": "repeats",
    "z = Squeeze(present) y = ReduceSum<keepdims = 0>(z)": "number of its axes",
    "y = ReduceMean(past, one)": "at a cache length of 0.*empty axis",
    BRANCH: "an If or a Loop depends",
    LOOP: r"\(Loop\): it is not supported on what",
}


@pytest.mark.parametrize("body", REFUSED, ids=REFUSED.values())
def test_refuses_what_padding_could_change(client, body):
    with pytest.raises(reflexd.InvalidArgumentError, match=REFUSED[body]):
        upload(client, cached(body), cache_length=5)


def test_an_index_into_the_unused_places_fails(client):
    file = cached("""m = ReduceMax<keepdims = 0>(x) i = Cast<to = 7>(m)
        y = Gather<axis = 1>(present, i)""")
    with client.session(upload(client, file, cache_length=5), timeout=PATIENCE) as r:
        for index in 1, -2:
            with pytest.raises(reflexd.OutOfRangeError, match="an index"):
                r.step(np.full((1, 4), index))
        assert_array_equal(r.step(np.full((1, 4), -1)).ravel(), [-1] * 4)


def test_refuses_lengths_that_make_no_sense(client):
    plain = model_of("(float[1, 2] x) => (float[] y) { y = Relu(x) }")
    for file, tokens, length, message in [
        (GPT, 1, -1, "from 1 to 16384"),
        (GPT, 1, 2**40, "from 1 to 16384"),
        (GPT, 3, 2, "one step makes 3 entries"),
        (plain, 1, 8, "no cache was found"),
    ]:
        with pytest.raises(reflexd.InvalidArgumentError, match=message):
            upload(client, file, tokens, cache_length=length)
