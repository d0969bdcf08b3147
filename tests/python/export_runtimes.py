"""Runs exported files in the programs that they are for."""

import ctypes

import numpy as np
import onnx
import onnxruntime

from harness import run, tool

WARNINGS = "-Wall -Wextra -Werror -pedantic -Wshadow -Wconversion -Wdouble-promotion"

DRIVER = """
#include "{header}"
extern "C" {{
static {space}::State state_{n};
void reset_{n}() {{ {space}::reset(state_{n}); }}
bool step_{n}(const float* x, float* y) {{ return {space}::step(state_{n}, x, y); }}
bool check_{n}() {{ return {space}::check_example(state_{n}); }}
const char* name_{n}() {{ return {space}::kName; }}
const void* port_{n}(bool input, unsigned i) {{
  using namespace {space};
  const auto bytes = input ? sizeof(kInputs) : sizeof(kOutputs);
  return i < bytes / sizeof(Port) ? (input ? kInputs + i : kOutputs + i) : nullptr;
}}
}}
"""


class Port(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("offset", ctypes.c_int32),
        ("size", ctypes.c_int32),
    ]


class Header:
    """One of the headers in a library."""

    def __init__(self, library, number):
        def function(name, result):
            found = getattr(library, f"{name}_{number}")
            found.restype = result
            return found

        self.reset = function("reset", None)
        self.check_example = function("check", ctypes.c_bool)
        self.name = function("name", ctypes.c_char_p)().decode()
        self._step = function("step", ctypes.c_bool)
        port = function("port", ctypes.POINTER(Port))
        self.inputs, self.outputs = {}, {}
        for is_input, ports in (True, self.inputs), (False, self.outputs):
            while found := port(is_input, len(ports)):
                p = found.contents
                ports[p.name.decode()] = slice(p.offset, p.offset + p.size)

    def step(self, x):
        """None if the header refuses."""
        x = np.ascontiguousarray(x, np.float32)
        y = np.zeros(max(s.stop for s in self.outputs.values()), np.float32)
        return y if self._step(x.ctypes, y.ctypes) else None

    def run(self, inputs):
        """From [steps, rows, ...] for each port to [steps, rows, size] for each."""
        steps, rows = next(iter(inputs.values())).shape[:2]
        x = np.concatenate([inputs[p].reshape(steps, rows, -1) for p in self.inputs], 2)
        episodes = []
        for row in range(rows):
            self.reset()
            episodes.append([self.step(observation) for observation in x[:, row]])
        y = np.array(episodes).swapaxes(0, 1)
        return {port: y[..., place] for port, place in self.outputs.items()}


def compile_headers(folder, namespaces, compiler="g++", flags="-O0"):
    """Builds {path: namespace} into one library, which may need only C's math."""
    source, library = folder / f"{compiler}.cc", folder / f"{compiler}.so"
    source.write_text(
        "".join(
            DRIVER.format(header=header, space=space, n=n)
            for n, (header, space) in enumerate(namespaces.items())
        )
    )
    strict = f"-std=c++17 -fno-exceptions -fno-rtti {WARNINGS} {flags}".split()
    bare = ["-shared", "-fPIC", "-nostdlib", "-fno-stack-protector"]
    run(tool(compiler), *strict, *bare, source, "-o", library, "-lm")
    needed = run(tool("nm"), "-Du", "--format=just-symbols", library).stdout.split()
    assert all("@" in s or s in ("memcpy", "memmove", "memset") for s in needed), needed
    loaded = ctypes.CDLL(str(library))
    return [Header(loaded, n) for n in range(len(namespaces))]


def run_onnx(path, inputs):
    """Runs [steps, rows, ...] for each port, feeding each X_out back as X_in."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    steps, rows = next(iter(inputs.values())).shape[:2]
    types = {p.name: p.type[len("tensor(") : -1] for p in session.get_inputs()}
    inputs = {
        port: x.astype(np.float32 if types[port] == "float" else types[port])
        for port, x in inputs.items()
    }
    states = {
        p.name: np.zeros([rows, *p.shape[1:]], np.float32)
        for p in session.get_inputs()
        if p.name not in inputs
    }
    names = [p.name for p in session.get_outputs()]
    results = []
    for step in range(steps):
        feeds = {port: x[step] for port, x in inputs.items()} | states
        y = dict(zip(names, session.run(None, feeds), strict=True))
        states = {s: y.pop(s.removesuffix("_in") + "_out") for s in states}
        results.append(y)
    return {port: np.stack([y[port] for y in results]) for port in results[0]}
