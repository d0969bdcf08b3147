"""Outside linters, on the files that they are for."""

from harness import ROOT, run, tool


def test_hadolint_passes_the_dockerfile():
    run(tool("hadolint"), ROOT / "Dockerfile")


def test_buf_passes_the_protos():
    run(tool("buf"), "lint", cwd=ROOT)
