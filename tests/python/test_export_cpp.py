"""Exported C++ headers, compiled and run."""

import numpy as np
import pytest

from export_cases import (
    LARGEST_HEADER_MODEL,
    convert,
    corpus_cases,
    describe,
    layer_cases,
    onnx_fixtures,
    refusal,
)
from export_runtimes import compile_headers
from harness import CARTPOLE, QUADROTOR, corpus, reflexctl, run, tool

HOSTILE = [
    'a"; } int main( /* \\',
    "*/ #error ??/",
    "@STEP@ @NAME@ $0 %s %n",
    "größe \u202e 1",
    "int",
]


def check_cases(cases, folder, **options):
    namespaces = {
        convert(c.model, "cpp", folder / f"{c.name}.h", "--namespace", f"n::m{n}"): (
            f"n::m{n}"
        )
        for n, c in enumerate(cases)
    }
    headers = compile_headers(folder, namespaces, **options)
    for case, header in zip(cases, headers, strict=True):
        assert header.check_example(), case.name
        y = header.run(case.inputs)
        case.check({p: y[p].reshape(e.shape) for p, e in case.outputs.items()})


def test_every_layer_matches_pytorch(tmp_path):
    check_cases(layer_cases(tmp_path), tmp_path)


def test_onnx_operators_match_onnx_runtime(tmp_path):
    check_cases(onnx_fixtures(), tmp_path)


def test_rltools_corpus_optimized(tmp_path):
    corpus("rltools")
    check_cases(corpus_cases("rltools"), tmp_path, flags="-O2")


def test_onnx_corpus(tmp_path):
    corpus("onnx")
    cases = [
        case
        for case in corpus_cases("onnx")
        if sum(f.stat().st_size for f in case.model.parent.glob("*.onnx*"))
        <= LARGEST_HEADER_MODEL
    ]
    check_cases(cases, tmp_path)


@pytest.mark.parametrize("compiler", ["g++", "clang++-14"])
def test_hostile_names_stay_text(tmp_path, compiler):
    stem = '9 "*\\\n#error ??= größe\\'
    model = describe(
        tmp_path,
        stem,
        inputs=[{"name": name, "shape": [1]} for name in HOSTILE],
        layers=[
            {"type": "concat", "inputs": HOSTILE},
            *({"type": "dense", "out": 2, "name": "." + name} for name in HOSTILE),
        ],
        outputs=[{"name": name, "value": "." + name} for name in HOSTILE],
    )
    namespaces = {
        convert(model, "cpp", tmp_path / "a.h"): "reflexd_9_error_gr_e",
        convert(QUADROTOR, "cpp", tmp_path / "b.h"): "reflexd_quadrotor",
    }
    header, other = compile_headers(tmp_path, namespaces, compiler)
    assert header.name == stem
    assert list(header.inputs) == list(header.outputs) == HOSTILE
    assert header.check_example() and other.check_example()


def test_a_refused_step_changes_nothing(tmp_path):
    model = describe(
        tmp_path,
        "tokens",
        inputs=[{"shape": [1]}],
        layers=[
            {"type": "embedding_lookup", "vocabulary": 3, "dim": 4},
            {"type": "flat"},
            {"type": "gru", "hidden": 4},
        ],
    )
    path = convert(model, "cpp", tmp_path / "tokens.h")
    (header,) = compile_headers(tmp_path, {path: "reflexd_tokens"})
    header.reset()
    expected = [header.step([1]), header.step([2])]
    header.reset()
    first = header.step([1])
    for bad in 3, -1, 0.5, np.nan, np.inf:
        assert header.step([bad]) is None
    np.testing.assert_array_equal([first, header.step([2])], expected)


def test_the_example_catches_a_wrong_build(tmp_path):
    path = convert(QUADROTOR, "cpp", tmp_path / "q.h")
    path.write_text(path.read_text().replace("tanhf(", "atanf("))
    (header,) = compile_headers(tmp_path, {path: "reflexd_quadrotor"})
    assert not header.check_example()


def test_two_models_with_one_name_in_one_program(tmp_path):
    for name, model in ("a", QUADROTOR), ("b", CARTPOLE):
        convert(model, "cpp", tmp_path / f"{name}.h", "--namespace", "same")
        (tmp_path / f"{name}.cc").write_text(
            f'#include "{name}.h"\n#include "{name}.h"\n'
            f"int {name}() {{ static same::State s;"
            " return same::check_example(s) ? same::kInputs[0].size : 0; }"
        )
    (tmp_path / "main.cc").write_text(
        "int a(); int b(); int main() { return a() == 22 && b() == 2 ? 0 : 1; }"
    )
    run(tool("g++"), "-std=c++17", "a.cc", "b.cc", "main.cc", cwd=tmp_path)
    run(tmp_path / "a.out")


@pytest.mark.parametrize("space", ["a b", "1a", "a::", "class", "a::std", "a{}", "_A"])
def test_bad_namespace(tmp_path, space):
    flags = ["--format", "cpp", "--namespace", space, "-o", tmp_path / "x"]
    result = reflexctl("convert", CARTPOLE, *flags, check=False)
    assert result.returncode == 2 and "cannot be a C++ namespace" in result.stderr


def test_too_many_weights(tmp_path):
    layers = [{"type": "dense", "out": 4097}]
    model = describe(tmp_path, "big", inputs=[{"shape": [4096]}], layers=layers)
    assert "the limit is 16777216; use ONNX" in refusal(model, "cpp", tmp_path)
