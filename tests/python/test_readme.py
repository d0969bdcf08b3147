"""The README's commands, and the links between the manual's pages."""

import json
import re
import sys

import grpc

import manual_pages
from harness import BIN, PATIENCE, ROOT, background, free_port, run, tool

README = (ROOT / "README.md").read_text()


def blocks(language):
    return [text for kind, text in manual_pages.blocks("README.md") if kind == language]


def test_its_commands_work(tmp_path):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/bin").symlink_to(BIN)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    # The default ports may be a developer's own server's.
    address = f"127.0.0.1:{free_port()}"
    env = {"REFLEXD_LISTEN": address, "REFLEXD_SERVER": address}
    env |= {"REFLEXD_METRICS_LISTEN": "off", "PATH": f"{tool('grpcurl').parent}:/bin"}
    script = "".join(blocks("sh")).replace("localhost:50051", address)
    commands = [line for line in script.replace("\\\n", "").splitlines() if line]

    # These built the programs that run here, and DemoTest runs the demo.
    known = re.findall(r"^  (\w+)", run(ROOT / "dev", "help").stdout, re.MULTILINE)
    while commands[0].startswith("./dev "):
        assert commands.pop(0).split()[1] in known

    server = ["sh", "-c", "cd $0; exec " + commands.pop(0).removesuffix("&"), tmp_path]
    with background(server, tmp_path / "log", env):
        with grpc.insecure_channel(address) as channel:
            grpc.channel_ready_future(channel).result(PATIENCE)
        printed = [
            run("sh", "-c", line, env=env, cwd=tmp_path).stdout for line in commands
        ]
        (loop,) = blocks("python")
        actions = run(sys.executable, "-c", loop.replace("localhost:50051", address))

    (by_grpcurl,) = json.loads(printed[0])["outputs"][0]["values"]
    first, second = (float(line.strip("[]")) for line in actions.stdout.splitlines())
    assert abs(first - by_grpcurl) < 1e-5 < abs(second - first)
    assert "version 2" in printed[1]
    assert "step(" in (tmp_path / "cartpole.h").read_text()


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_every_page_is_listed():
    pages = sorted(ROOT.glob("docs/*.md"))
    for page in [*ROOT.glob("*.md"), *pages]:
        for path, anchor in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()
        ):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
    index = (ROOT / "docs/index.md").read_text()
    assert [page.name for page in pages if f"({page.name})" not in index] == [
        "index.md"
    ]
    assert "(docs/index.md)" in README
