"""Writes the models in recorded/, and ONNX Runtime's results for them.

It needs torch, onnx, onnxscript and onnxruntime: python tests/data/onnx/record.py
"""

from itertools import chain
from pathlib import Path

from cases import Case, record
from diffusion import sampler
from exports import policies
from loops import flow, loops
from operators import operators

if __name__ == "__main__":
    diffusion = Case("diffusion_loop", sampler(3, (4, 8), 2, 8))
    for case in chain(operators(), policies(), loops(), [diffusion]):
        # Constants do not differ from row to row.
        rows = 1 if "folded" in case.name else 2
        record(case, Path(__file__).parent / "recorded", rows)
    # Not among the others, which the tests also mutate and run on an emulated GPU.
    for turns in (100, 1000):
        record(flow(turns), Path(__file__).parent / "flows")
