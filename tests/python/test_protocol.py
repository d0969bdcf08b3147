"""The generated package reflexd.v1."""

import importlib.util
import pickle

import grpc

from harness import CARTPOLE
from reflexd import v1


def test_raw_stubs_reach_a_server_across_a_restart(serve):
    server = serve("--model", f"cart={CARTPOLE}")
    inputs = [v1.Tensor(values=[0, 0.05])]
    for step in (0, 1):
        request = v1.EvaluateStepRequest(
            model="cart", sessions=["a"], steps=[step], inputs=inputs
        )
        with grpc.insecure_channel(server.address) as channel:
            assert v1.InferenceStub(channel).EvaluateStep(request).steps == [step]
        server.restart()


def test_messages_need_no_module_named_reflex():
    assert importlib.util.find_spec("reflex") is None
    tensor = v1.Tensor(name="x", dtype=v1.DATA_TYPE_UINT8)
    assert pickle.loads(pickle.dumps(tensor)) == tensor
