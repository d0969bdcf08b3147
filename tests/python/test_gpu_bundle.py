"""The GPU bundle's script, with small shell scripts in place of its programs."""

import re
import shutil
import subprocess
import tarfile

import pytest

from harness import ROOT, run, wait_for

OK = 'echo "[       OK ] Gpu/A.B (1 ms)"'
FAILED = 'echo "[  FAILED  ] Gpu/A.C (1 ms)"'
HANG = "sleep 600"
BENCH = """case $2 in
  device) echo "cuda:0 (a stand-in)" ;;
  *) echo "| figures of $2 |" ;;
esac"""


class Bundle:
    def __init__(self, folder, **programs):
        stage = folder / "stage"
        defaults = {"cuda_test": OK, "gpu_bench": BENCH, "reflexd": "exit 1"}
        for name, body in (defaults | programs).items():
            path = stage / ("tests/bin" if name == "cuda_test" else "bin") / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#!/bin/sh\n{body}\n")
            path.chmod(0o755)
        (stage / "libc").mkdir()
        (stage / "libc/version").write_text("glibc 2.0")
        with tarfile.open(folder / "programs.tar.xz", "w:xz") as archive:
            archive.add(stage, ".")
        (folder / "VERSION").write_text("a test")
        self.out = folder / "out"
        script = shutil.copy(ROOT / "tests/bench/gpu/run", folder)
        self.command = [script, "--out", self.out]

    def run(self, *options):
        return run(*self.command, *options, check=False)

    def read(self, name="report.md"):
        path = self.out / name
        return path.read_text() if path.exists() else ""

    def results(self):
        return dict(re.findall(r"^\| (\w+) \| ([\w ]+) \| .* \|$", self.read(), re.M))


def test_a_failure_does_not_stop_the_later_stages(tmp_path):
    bundle = Bundle(tmp_path)
    assert bundle.run("--only", "sweep,served", "--only", "tests").returncode == 1
    results = bundle.results()
    assert list(results)[1:4] == ["served", "tests", "benchmark"]
    assert [results[stage] for stage in ("served", "tests", "benchmark", "sweep")] == [
        "FAILED",
        "passed",
        "NOT RUN",
        "passed",
    ]
    assert "**FAILED**" in bundle.read()
    assert "figures of sweep" in bundle.read()


def test_the_report_names_why_a_stage_failed(tmp_path):
    bundle = Bundle(tmp_path, reflexd="echo this model needs cuBLASLt >&2; exit 1")
    assert bundle.run("--only", "served").returncode == 1
    assert "this model needs cuBLASLt" in bundle.read()


def test_some_stages_alone_never_qualify_a_gpu(tmp_path):
    bundle = Bundle(tmp_path)
    assert bundle.run("--only", "tests").returncode == 3
    assert "**INCOMPLETE" in bundle.read()


def test_minutes_cut_off_a_stage_that_hangs(tmp_path):
    bundle = Bundle(tmp_path, cuda_test=HANG)
    assert bundle.run("--only", "tests", "--minutes", "0.07").returncode == 3
    # On a slow machine the time may run out before the stage starts.
    assert bundle.results()["tests"] in ("CUT OFF", "NOT RUN")


def test_the_report_is_true_while_a_stage_runs_and_after_a_signal(tmp_path):
    bundle = Bundle(tmp_path, cuda_test=f"{OK}; {HANG}")
    options = ["--only", "tests,sweep"]
    with subprocess.Popen([*bundle.command, *options]) as process:
        try:
            wait_for("the tests to start", lambda: "OK" in bundle.read("tests.log"))
            during = bundle.read()
        finally:
            process.terminate()
    assert process.returncode == 3
    for report in (during, bundle.read()):
        assert "**INCOMPLETE" in report
        assert "| tests | UNFINISHED |" in report
        assert "| sweep | NOT RUN |" in report


def test_a_failed_test_counts_whatever_the_exit_code(tmp_path):
    bundle = Bundle(tmp_path, cuda_test=f"{OK}; {FAILED}")
    assert bundle.run("--only", "tests").returncode == 1
    assert "1 passed, 1 failed" in bundle.read()


def test_without_a_gpu_nothing_runs(tmp_path):
    bundle = Bundle(tmp_path, gpu_bench="echo no NVIDIA driver >&2; exit 3")
    assert bundle.run().returncode == 3
    assert "**NO GPU" in bundle.read()
    assert "no NVIDIA driver" in bundle.read()
    assert "passed" not in bundle.results().values()


@pytest.mark.parametrize(
    "options",
    [["--only", "nothing"], ["--only"], ["--minutes", "0"], ["--minutes", "soon"]],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options):
    bundle = Bundle(tmp_path)
    result = bundle.run(*options)
    assert result.returncode == 2
    assert "--help" in result.stderr
    assert not bundle.out.exists()


def test_the_help_names_the_options_and_every_stage(tmp_path):
    bundle = Bundle(tmp_path, gpu_bench="exit 3")
    bundle.run()
    text = bundle.run("--help").stdout
    for word in ["--only STAGE", "--minutes N", *bundle.results()]:
        assert word in text
