"""The converter where PyTorch is not installed. Its other tests are in convert/."""

import importlib.util
import re
import sys

import pytest

import reflexd
from converter import TRAINERS_PYTHON, has_pytorch, run_tests_with
from harness import ROOT, corpus, program, reflexctl, run
from reflexd.convert._operators import SERVED_OPERATORS


def test_with_pytorch_and_the_trainers():
    """They have an environment of their own, and one process imports them once."""
    if not has_pytorch():
        pytest.skip("PyTorch and the trainers are not installed")
    run_tests_with([TRAINERS_PYTHON], "convert")


def test_the_converter_knows_the_operators_that_the_manual_lists():
    page = (ROOT / "docs/onnx-operators.md").read_text()
    table = page.partition("## Operators")[2].partition("\n## ")[0]
    rows = "".join(line for line in table.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", rows)) == SERVED_OPERATORS


def test_importing_the_client_imports_none_of_the_extra():
    script = "import sys, reflexd; print({'torch', 'onnx', 'yaml'} & set(sys.modules))"
    assert run(sys.executable, "-c", script).stdout == "set()\n"


@pytest.mark.skipif(importlib.util.find_spec("torch"), reason="PyTorch is installed")
def test_without_the_extra_each_way_in_says_what_to_install(serve, connect, tmp_path):
    source = corpus("convert/torch/unitree_g1_lstm/motion.pt")
    remedy = re.escape("pip install 'reflexd[convert]'")
    with pytest.raises(reflexd.ConversionError, match=remedy):
        connect(serve().address).models.upload("walk", source)
    with (
        pytest.raises(reflexd.ConversionError, match=remedy),
        reflexd.serve({"walk": source}, program=program("reflexd")),
    ):
        pass
    output = tmp_path / "walk.onnx"
    result = run(
        sys.executable, "-m", "reflexd.convert", source, "-o", output, check=False
    )
    assert result.returncode == 1 and re.search(remedy, result.stderr)
    assert not output.exists()


@pytest.mark.parametrize(
    "file, kind",
    [
        ("unitree_g1_lstm/motion.pt", "TorchScript"),
        ("made_pt2_buffer/policy.pt2", "torch.export"),
        ("made_rsl_mlp/model_4.pt", "PyTorch checkpoint"),
        ("aerial_gym_rl_games/attitude_policy.pth", "PyTorch checkpoint"),
        ("made_sb3_sac/sac.zip", "Stable-Baselines3"),
    ],
)
def test_the_programs_print_the_command_to_run(file, kind, serve, tmp_path):
    data = corpus(f"convert/torch/{file}").read_bytes()
    (tmp_path / "my policy").write_bytes(data)
    server = serve()
    here = {"check": False, "cwd": tmp_path}
    alone = (
        "--listen=off",
        "--unix-socket=socket",
        "--metrics-listen=off",
        "--data-dir=none",
    )
    for result in (
        reflexctl("inspect", "my policy", **here),
        server.ctl("upload", "walk", "my policy", **here),
        run(program("reflexd"), *alone, "--model=walk=my policy", **here),
    ):
        printed = result.stdout + result.stderr
        assert result.returncode != 0 and kind in printed
        assert "`reflexd-convert 'my policy' -o policy.onnx`" in printed
    with reflexd.Client(server.address) as client:
        with pytest.raises(
            reflexd.InvalidArgumentError, match=f"{kind}.*reflexd-convert"
        ):
            client.models.upload("walk", data)
        assert client.models.list() == []
