"""What the tests of robots' descriptions share. None of it needs PyTorch."""

import json

import numpy as np
import pytest

import reflexd
from converter import convert_arguments
from harness import PATIENCE, corpus
from reflexd.convert._cli import main


def load_case(name):
    """A case of convert/robots, with its inputs and outputs as arrays."""
    case = json.loads(corpus(f"convert/robots/{name}/case.json").read_text())
    for side in "inputs", "outputs":
        case[side] = {
            port: np.reshape(x["data"], x["shape"]) for port, x in case[side].items()
        }
    return case


def served_outputs(client, model, sensors):
    """Every output of robots that step together, as [steps, robots, joints]."""
    steps, robots = next(iter(sensors.values())).shape[:2]
    results = []
    with client.vector_session(model, robots, timeout=PATIENCE) as session:
        for step in range(steps):
            session.step({port: values[step] for port, values in sensors.items()})
            results.append(session.last.outputs)
    return {port: np.array([x[port] for x in results]) for port in results[0]}


def assert_case_matches(name, client, folder, capsys):
    """Also through the description that it prints, which must give the same model."""
    case, (policy, *options) = load_case(name), convert_arguments(name)
    output, printed = folder / "wrapped.onnx", folder / "printed.yaml"
    assert main([policy, *options, "-o", str(output)]) == 0
    client.models.upload(name, output)
    info = client.models.get(name)
    assert [port.name for port in info.inputs] == list(case["inputs"])
    assert [port.name for port in info.outputs] == list(case["outputs"])
    outputs = served_outputs(client, name, case["inputs"])
    for port, expected in case["outputs"].items():
        np.testing.assert_allclose(outputs[port], expected, atol=case["atol"], rtol=0)
    names = info.metadata.get("reflexd.elements.joint_target", "null")
    assert json.loads(names) == case.get("joint_names")

    capsys.readouterr()
    assert main([str(output), "--print-robot"]) == 0
    printed.write_text(capsys.readouterr().out)
    client.models.upload(f"{name}.again", reflexd.convert(policy, robot=printed))
    again = served_outputs(client, f"{name}.again", case["inputs"])
    np.testing.assert_equal(again, outputs)


def assert_refused(cause, policy, **options):
    output = policy.with_name("refused.onnx")
    with pytest.raises(reflexd.ConversionError, match=cause):
        reflexd.convert(policy, output, **options)
    assert not output.exists()
