"""Both branches of an If run, and the one that is not taken must do no harm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import reflexd
from onnx_text import model_of, runtime_of

LOOK_UP = "a() => (float[] u) {t = Gather(w(%d, 4), j) u = Add(t, h)}"
SKIP = "z() => (float[] v) {v = Sin(h)}"


@pytest.mark.parametrize("turns", [8, 513])
def test_a_branch_can_keep_a_loops_index_in_range(serve, connect, turns):
    file = model_of(f"""(float[1, 4] x) => (float[] y)
        <int64 N = {{{turns}}}, int64 one = {{1}}> {{
        y = Loop(N, , x) <body = b(int64 i, bool go, float[] h)
            => (bool on, float[] n) {{
            on = Identity(go) j = Add(i, one) e = Less(j, N)
            n = If(e) <then_branch = {LOOK_UP % turns}, else_branch = {SKIP}>
        }}> }}""")
    client, x = connect(serve().address), np.ones((1, 4), np.float32)
    client.models.upload("m", file)
    expected = runtime_of(file).run(None, {"x": x})[0]
    assert_allclose(client.evaluate("m", x), expected, atol=1e-3)


def test_only_the_branch_that_is_taken_can_fail_a_row(serve, connect):
    file = model_of(f"""(float[1, 4] h, int64[1] j) => (float[] y) <int64 N = {{9}}> {{
        e = Greater(j, N)
        y = If(e) <then_branch = {SKIP}, else_branch = {LOOK_UP % 5}> }}""")
    client, h = connect(serve().address), np.ones((1, 4), np.float32)
    client.models.upload("m", file)
    for index in 3, 20:
        feed = {"h": h, "j": np.array([index])}
        expected = runtime_of(file).run(None, feed)[0]
        assert_allclose(client.evaluate("m", feed), expected, atol=1e-6)
    with pytest.raises(reflexd.OutOfRangeError, match="index"):
        client.evaluate("m", {"h": h, "j": np.array([7])})
