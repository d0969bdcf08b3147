"""Integers in an ONNX model are exact or an error, and small floats keep digits."""

import json

import numpy as np
import onnxruntime
import pytest

import reflexd
from harness import reflexctl
from onnx_text import model_of, runtime_of
from reflexd import v1

LIMIT = 2**24


def upload(client, graph):
    file = model_of(graph)
    options = v1.OnnxOptions(batch_axis=False)
    client.models.upload("m", file, onnx=options, allow_port_change=True)
    return file


def graph_of(kind, nodes, count, constants=""):
    """Nodes that make y from the inputs a and b."""
    return (
        f"({kind}[{count}] a, {kind}[{count}] b) => (int64[] out) {constants} "
        f"{{ {nodes} out = Cast<to=7>(y) }}"
    )


def served(client, a, b):
    inputs = {"a": np.array([a], np.int64), "b": np.array([b], np.int64)}
    return client.evaluate("m", inputs)[0].astype(np.int64).tolist()


def folded(client, kind, nodes, a, b):
    """The same with a and b as constants."""
    constants = ", ".join(
        f"{kind}[{len(x)}] {name} = {{{str(x)[1:-1]}}}"
        for name, x in {"a": a, "b": b}.items()
    )
    upload(
        client,
        f"(float[1] x) => (int64[] out) <{constants}> "
        f"{{ {nodes} out = Cast<to=7>(y) }}",
    )
    return client.evaluate("m", [[0.0]])[0].astype(np.int64).tolist()


TOP = "k = Constant<value_ints=[1]>() y, at = TopK(a, k)"


@pytest.mark.parametrize(
    ("kind", "nodes", "a", "b", "expected"),
    [
        ("int8", "y = Neg(a)", [-128, 5], [0, 0], [-128, -5]),
        ("int8", "y = Abs(a)", [-128, -5], [0, 0], [-128, 5]),
        ("int8", "y = Div(a, b)", [-128, -7], [-1, 2], [-128, -3]),
        ("int8", "y = Add(a, b)", [127, -128], [1, -1], [-128, 127]),
        ("int16", "y = Neg(a)", [-32768], [0], [-32768]),
        ("int8", TOP, [-128, 3, -1], [0, 0, 0], [3]),
        ("uint8", TOP, [0, 3, 200], [0, 0, 0], [200]),
        ("uint8", "y = Sub(a, b)", [1], [2], [255]),
        ("uint8", "y = Mul(a, b)", [255], [255], [1]),
        ("uint16", "y = Add(a, b)", [65535], [2], [1]),
        ("uint32", "y = Sub(a, b)", [7], [2], [5]),
        ("int32", "y = Cast<to=3>(a)", [200, -LIMIT], [0, 0], [-56, 0]),
        ("int64", "y = Add(a, b)", [LIMIT - 2], [1], [LIMIT - 1]),
        ("int64", "y = Div(a, b)", [LIMIT - 2, LIMIT], [3, -7], [5592404, -2396745]),
        ("int64", "y = Mod(a, b)", [-7, LIMIT], [3, 97], [2, 96]),
        ("int64", "y = Pow(a, b)", [3, -2, 2], [15, 23, 0], [3**15, -(2**23), 1]),
        ("int64", "y = Pow(a, b)", [-1, 0, 2, -1], [99, 64, -1, -3], [-1, 0, 0, -1]),
        ("int64", "y = MatMul(a, b)", [2000, -3], [4000, 5], 7999985),
    ],
)
def test_integers_wrap_and_divide_as_onnx_says(client, kind, nodes, a, b, expected):
    upload(client, graph_of(kind, nodes, len(a)))
    assert served(client, a, b) == expected
    assert folded(client, kind, nodes, a, b) == expected


def modulo(nodes):
    """Brings r within the limit, so that only a number on the way is beyond it."""
    return f"{nodes} m = Constant<value_int=97>() n = CastLike(m, r) y = Mod(r, n)"


BIG = LIMIT - 1
SUM = "r = ReduceSum(a)"
RUNNING_SUM = "z = Constant<value_int=0>() r = CumSum(a, z)"


@pytest.mark.parametrize(
    ("kind", "nodes", "a", "b", "exact"),
    [
        ("int64", "r = Mul(a, b)", [12345], [31337], [59]),
        ("int64", "r = Add(a, b)", [LIMIT], [1], [(LIMIT + 1) % 97]),
        ("int32", "r = Mul(a, b)", [65537], [65537], [131073 % 97]),
        ("uint32", "r = Sub(a, b)", [1], [2], [(2**32 - 1) % 97]),
        ("int64", "r = Cast<to=12>(a)", [-1], [0], [(2**32 - 1) % 97]),
        ("int64", "r = Pow(a, b)", [3], [17], [3**17 % 97]),
        ("int64", SUM, [BIG, 2, -BIG], [0, 0, 0], [2]),
        ("int64", RUNNING_SUM, [BIG, 2], [0, 0], [BIG % 97, (BIG + 2) % 97]),
        ("int64", "r = ReduceProd(a)", [12345, 31337], [0, 0], [59]),
        ("int64", "r = MatMul(a, b)", [4097, -4096], [4097, 4098], 1),
    ],
)
def test_a_number_past_the_limit_fails_its_row_and_is_exact_in_a_constant(
    client, kind, nodes, a, b, exact
):
    upload(client, graph_of(kind, modulo(nodes), len(a)))
    served(client, [1] * len(a), [1] * len(a))
    with pytest.raises(reflexd.OutOfRangeError, match="whole number"):
        served(client, a, b)
    assert folded(client, kind, modulo(nodes), a, b) == exact


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_a_division_by_zero_fails_even_where_a_comparison_hides_it(client, operator):
    upload(client, graph_of("int64", f"r = {operator}(a, b) y = Less(r, a)", 1))
    assert served(client, [7], [2]) == [1]
    with pytest.raises(reflexd.OutOfRangeError):
        served(client, [7], [0])


def test_a_constant_past_the_limit_is_not_taken_for_the_limit(client):
    big = f"<int64 big = {{{LIMIT + 1}}}>"
    for operator, expected in {"Equal": 0, "Less": 1, "Min": LIMIT}.items():
        upload(client, graph_of("int64", f"y = {operator}(a, big)", 1, big))
        assert served(client, [LIMIT], [0]) == [expected]
    upload(client, graph_of("int64", "y = Max(a, big)", 1, big))
    with pytest.raises(reflexd.OutOfRangeError):
        served(client, [0], [0])


@pytest.mark.parametrize(
    ("kind", "nodes", "a"),
    [
        ("uint64", "r = Sub(b, a)", 2),
        ("int64", "d = Cast<to=11>(a) r = Cast<to=7>(d)", LIMIT + 1),
        ("int64", "r = ReduceL2(a)", LIMIT + 1),
        ("float", "r = Cast<to=6>(a)", 3e9),
    ],
)
def test_a_constant_that_cannot_be_exact_is_refused(client, kind, nodes, a):
    with pytest.raises(reflexd.InvalidArgumentError, match="smaller|clip"):
        folded(client, kind, modulo(nodes), [a], [1])


def test_a_cast_fails_for_a_float_that_has_lost_digits(client):
    upload(client, f"(double[1] x) => (int64[1] y) {{ {modulo('r = Cast<to=7>(x)')} }}")
    assert client.evaluate("m", [[-98.9]]) == 96
    with pytest.raises(reflexd.OutOfRangeError):
        client.evaluate("m", [[LIMIT + 1.0]])


def test_a_clipped_cast_takes_any_float_as_a_motion_policy_needs(client):
    upload(
        client,
        "(float[1] time) => (float[1] pose) "
        "<float[3] poses = {5,6,7}, int64 last = {2}>"
        "{ t = Cast<to=7>(time) frame = Min(t, last) pose = Gather(poses, frame) }",
    )
    poses = client.evaluate("m", [[0.5], [1.5], [1e9]])
    assert poses.tolist() == [[5], [6], [7]]


COUNTER = """(int64[1] by, int64[1] count_in) => (int64[1] seen, int64[1] count_out) {
    count_out = Add(count_in, by)
    seen = Identity(count_in)
}"""


def test_a_counter_in_state_fails_instead_of_sticking(client):
    client.models.upload("counter", model_of(COUNTER))
    with client.session("counter") as robot:
        assert robot.step([LIMIT - 2]) == 0
        assert robot.step([1]) == LIMIT - 2
        with pytest.raises(reflexd.OutOfRangeError, match="whole number"):
            robot.step([2])
        assert robot.step([0]) == LIMIT - 1


AS_DOUBLES = "d = Cast<to=11>(a) e = Cast<to=11>(b)"


@pytest.mark.parametrize(
    ("kind", "nodes"),
    [
        ("int64", "r = Mul(d, e) y = Mod<fmod=1>(r, m)"),
        ("double", "r = Mul(d, e) y = Mod<fmod=1>(r, m)"),
        ("double", "r = Mul(d, e) s = Add(r, m) y = Sub(s, r)"),
        ("int64", "r = Mul(d, e) s = Add(r, m) y = Greater(s, r)"),
        ("int64", "r = MatMul(d, e) s = Add(r, m) y = Greater(s, r)"),
    ],
)
def test_whole_numbers_in_doubles_are_exact_or_fail(client, kind, nodes):
    graph = graph_of(kind, f"{AS_DOUBLES} {nodes}", 1, "<double m = {97}>")
    file = upload(client, graph)
    feed = {"a": np.array([1234], kind), "b": np.array([3133], kind)}
    assert (
        served(client, [1234], [3133]) == runtime_of(file).run(None, feed)[0].tolist()
    )
    with pytest.raises(reflexd.OutOfRangeError, match="whole number"):
        served(client, [12345], [31337])


@pytest.mark.parametrize(
    "step",
    ["count_out = Add(count_in, by)", "c = Add(by, count_in) count_out = Relu(c)"],
)
def test_a_counter_in_a_double_fails_instead_of_sticking(client, step):
    graph = COUNTER.replace("int64", "double")
    graph = graph.replace("count_out = Add(count_in, by)", step)
    client.models.upload("double", model_of(graph))
    with client.session("double") as robot:
        assert robot.step([LIMIT - 1.0]) == 0
        with pytest.raises(reflexd.OutOfRangeError, match="whole number"):
            robot.step([2.0])
        assert robot.step([0.0]) == LIMIT - 1


def test_an_ordinary_policy_in_doubles_has_no_checks(tmp_path):
    path = tmp_path / "doubles.onnx"
    path.write_bytes(
        model_of("""(double[N,2] x, int64[N,2] seen, double[N,2] h_in) =>
        (double[N,2] y, int64[N,2] level, double[N,2] h_out)
        <double[2,2] k = {0.5, 1, 2, 3}, double dt = {0.02}, double never = {-1e9}> {
          mask = Cast<to=11>(seen)  offsets = Mul(mask, never)
          moved = Mul(x, dt)  h_out = Add(h_in, moved)
          sums = MatMul(h_out, k)  scores = Add(sums, offsets)  y = Tanh(scores)
          level = Cast<to=7>(y)
        }""")
    )
    layers = json.loads(reflexctl("inspect", path, "--json").stdout)["layers"]
    assert "range_check" not in {layer["type"] for layer in layers}


def test_an_export_fails_where_the_server_does(server, client, tmp_path):
    upload(client, graph_of("int64", modulo("r = Mul(a, b)"), 1))
    server.ctl("download", "m", "--format=onnx", "--output", tmp_path / "m.onnx")
    exported = runtime_of(tmp_path / "m.onnx")
    assert exported.run(None, {"a": [[12]], "b": [[31]]})[0] == 12 * 31 % 97
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.InvalidArgument):
        exported.run(None, {"a": [[12345]], "b": [[31337]]})


@pytest.mark.parametrize(
    ("kind", "inside", "outside"),
    [
        ("int8", -128, 128),
        ("int16", 32767, -32769),
        ("uint16", 0, -1),
        ("uint32", 0, -1),
    ],
)
def test_a_request_must_fit_the_type_of_the_input(client, kind, inside, outside):
    upload(client, graph_of(kind, "y = Identity(a)", 1))
    assert served(client, [inside], [0]) == [inside]
    with pytest.raises((reflexd.InvalidArgumentError, reflexd.OutOfRangeError)):
        served(client, [outside], [0])


@pytest.mark.parametrize("sent_as", [np.uint32, np.uint64, np.float64, np.int64])
def test_a_request_is_not_rounded_down_to_the_limit(client, sent_as):
    upload(client, "(int64[1] x) => (int64[1] y) { y = Identity(x) }")
    assert client.evaluate("m", np.array([[LIMIT - 1]], sent_as)) == LIMIT - 1
    with pytest.raises(reflexd.InvalidArgumentError):
        client.evaluate("m", np.array([[LIMIT + 1]], sent_as))


def test_a_long_quantized_sum_may_pass_the_limit_on_its_way_to_a_float(client):
    file = upload(
        client,
        "(uint8[1,2048] x) => (float[1,2] y) "
        "{ sums = MatMulInteger(x, u8(2048,2)) y = Cast<to=1>(sums) }",
    )
    x = np.full((1, 2048), 255, np.uint8)
    (expected,) = runtime_of(file).run(None, {"x": x})
    assert expected.min() > LIMIT
    np.testing.assert_allclose(client.evaluate("m", x[None])[0], expected, rtol=1e-4)


SMALL = np.geomspace(1e-30, 0.9999, 200)
LARGE = np.geomspace(1e-30, 3e38, 200)


@pytest.mark.parametrize(
    ("operator", "function", "x"),
    [
        ("Atanh", np.arctanh, [*SMALL, *-SMALL, 0]),
        ("Asinh", np.arcsinh, [*LARGE, *-LARGE, 0]),
        ("Acosh", np.arccosh, 1 + LARGE),
        ("Sinh", np.sinh, [*SMALL * 80, *-SMALL]),
        ("Tanh", np.tanh, [*SMALL, *-SMALL]),
        ("Tan", np.tan, [*SMALL, *-SMALL]),
        ("Asin", np.arcsin, [*SMALL, *-SMALL]),
        ("Atan", np.arctan, [*LARGE, *-LARGE]),
        ("Acos", np.arccos, 1 - SMALL),
        ("Elu", np.expm1, -SMALL),
        ("Celu", np.expm1, -SMALL),
        ("Log", np.log, [*1 + SMALL, *1 - SMALL]),
        ("Softplus", lambda x: np.log1p(np.exp(x)), -80 * SMALL),
    ],
)
def test_functions_keep_their_digits_near_zero(client, operator, function, x):
    x = np.array(x, np.float32)
    upload(client, f"(float[{len(x)}] x) => (float[] y) {{ y = {operator}(x) }}")
    expected = function(x.astype(np.float64))
    np.testing.assert_allclose(client.evaluate("m", x[None])[0], expected, rtol=2e-6)
