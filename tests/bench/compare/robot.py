"""robot_bench.cc with the Python client, or with ONNX Runtime's Python package."""

import json
import sys
import time

import numpy as np

import reflexd


def measure(asked, step):
    hz, clock = asked.get("hz", 0), time.perf_counter
    start, cpu_before = clock(), time.process_time()
    measured_from = start + asked.get("warmup", 0.1)
    end = measured_from + asked.get("seconds", 0.4)
    times, missed, ticks, now = [], 0, 0, start
    while now < end:
        if hz:
            time.sleep(max(start + ticks / hz - clock(), 0))
            now = clock()
        ticks += 1
        try:
            step()
        except reflexd.DeadlineExceededError:
            missed += now >= measured_from
        began, now = now, clock()
        if began >= measured_from:
            times.append(now - began)
    p50, p99 = np.quantile(times, [0.5, 0.99]) * 1e6
    return {
        "p50": p50,
        "p99": p99,
        "mean": np.mean(times) * 1e6,
        "steps": len(times),
        "missed": missed,
        "cpu": (time.process_time() - cpu_before) / (now - start),
    }


def in_process(asked, rows):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(asked["onnx"], options)
    feed = {"input": rows}
    if len(session.get_inputs()) == 1:
        return measure(asked, lambda: session.run(None, feed))
    width = session.get_inputs()[1].shape[-1]
    feed["h_in"] = np.zeros((1, len(rows), width), np.float32)

    def step():
        _, feed["h_in"] = session.run(None, feed)

    return measure(asked, step)


def served(asked, rows):
    settings = {key: asked[key] for key in ("shared_memory", "resend") if key in asked}
    timeout = asked.get("timeout_ms", 5000) / 1000
    with reflexd.Client(asked["server"], **settings) as client:
        if len(rows) == 1:
            session, rows = client.session("m", timeout=timeout), rows[0]
        else:
            session = client.vector_session("m", len(rows), timeout=timeout)
        if "ports" in asked:
            rows = {name: rows[..., :n].copy() for name, n in asked["ports"].items()}
        with session:
            session.wait_ready()
            report = measure(asked, lambda: session.step(rows))
            return report | {"shared_memory": session.uses_shared_memory}


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    rows = np.full((asked.get("rows", 1), asked["inputs"]), 0.5, np.float32)
    print(json.dumps((in_process if "onnx" in asked else served)(asked, rows)))
