"""What nvcc makes of the kernels for an H100, which no emulator can show."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest

from harness import ROOT, run
from machine_code import functions, innermost_loops


def nvdisasm():
    """From the package nvidia-cuda-nvdisasm, or else from the CUDA toolkit."""
    package = importlib.util.find_spec("nvidia")
    for folder in package.submodule_search_locations if package else []:
        for found in Path(folder).glob("*/bin/nvdisasm"):
            return found
    return shutil.which("nvdisasm") or pytest.skip("nvdisasm is not installed")


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """The compiler's report, and the listing."""
    nvcc = shutil.which("nvcc") or pytest.skip("nvcc is not installed")
    disassembler = nvdisasm()
    cubin = tmp_path_factory.mktemp("kernels") / "kernels.cubin"
    flags = ["-std=c++17", "-arch=sm_90", "-cubin", "-lineinfo", "-Xptxas=-v"]
    report = run(nvcc, *flags, "-I", ROOT, ROOT / "core/cuda/kernels.cu", "-o", cubin)
    listing = run(disassembler, "--print-code", "--print-line-info", cubin)
    return report.stdout + report.stderr, listing.stdout


def test_no_kernel_spills_a_register(compiled):
    spills = re.findall(r"(\d+) bytes spill", compiled[0])
    assert set(spills) == {"0"}


@pytest.mark.parametrize(("lines", "most_instructions"), [(1, 100), (4, 260)])
def test_the_dense_loop_keeps_its_loads_in_flight(compiled, lines, most_instructions):
    kernels = functions(compiled[1])
    (fused,) = (name for name in kernels if re.search(r"RunTile.*KernelE0E", name))
    (loop,) = (
        loop
        for loop in innermost_loops(kernels[fused])
        if "products-inl.h" in loop.sources
        and loop.count(r"LDG\S*CONSTANT") == 16
        and loop.count("FFMA") == 16 * lines
    )
    assert loop.loads_in_flight() == 16
    assert loop.count("LDS") == 16 * lines, "the inputs must come from shared memory"
    assert loop.count("BRA") == 1
    assert loop.count("LDL|STL") == 0
    assert len(loop.instructions) <= most_instructions
