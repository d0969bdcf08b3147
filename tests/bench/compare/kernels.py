"""The tables for what kernel_bench.cc measures."""

import json
from collections import defaultdict

from compare.manual import number, table, target, times
from compare.servers import EXPORTS, TITLES
from harness import program, run


def beside_onnx_runtime(lines):
    rows = [
        [TITLES[x["name"]], x["rows"], number(x["ours"]), number(x["peer"])]
        + [times(1 / x["ratio"])]
        for x in lines
    ]
    peer = f"ONNX Runtime {lines[0]['version']}, µs"
    return table(["Policy", "Rows", "Reflexd, µs", peer, "Speed-up"], rows)


def beside_the_peak(lines):
    rows = []
    for x in lines:
        share = x["work"] / x["peer_work"] / x["ratio"]
        whole = x["name"] in TITLES
        rows.append(
            [
                f"{TITLES[x['name']]}, with its ELUs" if whole else x["name"],
                x["rows"],
                number(x["work"] / x["ours"] / 1e3),
                f"{share:.0%}",
                f"{x['work'] / x['peer_work'] / x['best_ratio']:.0%}",
                "" if whole else target("80%", share >= 0.8),
            ]
        )
    header = ["Dense layer", "Rows", "Multiply-adds a ns", "Of the peak"]
    header += ["In the best rounds", "Target"]
    return table(header, rows)


def beside_a_tenth_of_the_size(lines):
    rows = []
    for x in lines:
        growth = x["ratio"] * x["peer_weights"] / x["weights"]
        costs = x["peer"] / x["peer_weights"], x["ours"] / x["weights"]
        rows.append(
            [x["rows"], *(number(cost * 1e6 / x["rows"]) for cost in costs)]
            + [times(growth), target("1.5×", growth <= 1.5)]
        )
    sizes = (f"{number(x[key])} weights" for key in ("peer_weights", "weights"))
    return table(["Rows", *sizes, "Ratio", "Target"], rows)


def beside_fp32(lines):
    rows = [
        [TITLES[one["name"]], one["kind"], times(1 / one["ratio"])]
        + [times(1 / many["ratio"]), f"{one['error']:.2%}"]
        for one, many in zip(lines[::2], lines[1::2], strict=True)
    ]
    return table(["Policy", "Weights", "Speed, 1 row", "64 rows", "Error"], rows)


def measure():
    kinds = defaultdict(list)
    output = run(program("kernel_bench"), EXPORTS, timeout=900).stdout
    for line in map(json.loads, output.splitlines()):
        kinds[line["kind"]].append(line)
    return {
        "onnx-runtime": beside_onnx_runtime(kinds["onnx"]),
        "peak": beside_the_peak(kinds["peak"]),
        "model-size": beside_a_tenth_of_the_size(kinds["size"]),
        "sixteen-bits": beside_fp32(kinds["bf16"] + kinds["fp16"]),
    }
