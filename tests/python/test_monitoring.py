"""The alerts and the dashboard, before promtool and a real server's metrics."""

import json
import re

import numpy as np
import pytest
import yaml

from chart_support import render
from harness import ROOT, run, tool, wait_for

ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())

RULES = [
    rule
    for group in yaml.safe_load(ALERTS.read_text())["groups"]
    for rule in group["rules"]
]
PANEL_QUERIES = [
    target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]
]
QUERIES = [
    *(rule["expr"] for rule in RULES),
    *PANEL_QUERIES,
    *(variable["query"] for variable in DASHBOARD["templating"]["list"]),
]


@pytest.fixture(scope="module")
def metrics(serve_module, tmp_path_factory):
    """Of a server that steps, gathers statistics and trains."""
    model = tmp_path_factory.mktemp("model") / "model.json"
    layers = [{"type": "standardize"}, {"type": "dense", "out": 1}]
    model.write_text(
        json.dumps({"inputs": [{"shape": [2]}], "seed": 1, "layers": layers})
    )
    server = serve_module(
        f"--model=walk={model}",
        "--model-option=walk:gather-statistics=true",
        "--websocket-listen=127.0.0.1:0",
    )
    server.ctl("step", "walk", "1,2")
    np.savez(model.with_suffix(".npz"), input=np.ones((4, 2)), output=np.ones((4, 1)))
    server.ctl(
        "train",
        "walk",
        "--data",
        model.with_suffix(".npz"),
        "--epochs",
        "100000000",
        "--detach",
    )
    text = wait_for(
        "a job's metrics",
        lambda: "training_loss" in (text := server.metrics()) and text,
    )
    server.kill()
    return text


def test_the_rules_pass_promtool():
    run(tool("promtool"), "check", "rules", ALERTS)
    cases = ROOT / "tests/python/data/alerts_test.yaml"
    run(tool("promtool"), "test", "rules", cases)
    assert set(re.findall(r"alertname: (\w+)", cases.read_text())) == {
        rule["alert"] for rule in RULES
    }


def test_the_metrics_pass_promtool(metrics):
    run(tool("promtool"), "check", "metrics", input=metrics)


def test_the_panels_queries_parse(tmp_path):
    rules = [
        {"record": f"panel_{i}", "expr": query.replace("$__rate_interval", "1m")}
        for i, query in enumerate(PANEL_QUERIES)
    ]
    (tmp_path / "rules").write_text(
        json.dumps({"groups": [{"name": "panels", "rules": rules}]})
    )
    run(tool("promtool"), "check", "rules", tmp_path / "rules")


@pytest.mark.parametrize("query", [query for query in QUERIES if "reflexd_" in query])
def test_a_query_names_only_what_the_server_has(metrics, query):
    exposed = {}
    for name, labels in re.findall(r"^(reflexd_\w+)(\S*)", metrics, re.MULTILINE):
        series = exposed.setdefault(name, set())
        series.update(re.findall(r'(\w+)="([^"]*)', labels))

    names = set(re.findall(r"reflexd_\w+", query))
    assert names <= exposed.keys()
    pairs = set().union(*(exposed[name] for name in names))
    known = {label for label, _ in pairs} | {"job", "instance"}
    grouped = ",".join(re.findall(r"by \(([^)]*)\)", query))
    assert set(re.findall(r"\w+", grouped)) <= known
    for label, choices in re.findall(r'(\w+)(?:=~|!=|=)"([^"]*)"', query):
        assert label in known
        if label in ("method", "state"):
            assert {(label, choice) for choice in choices.split("|")} <= pairs


def test_the_chart_binds_the_rules_to_its_own_job():
    monitoring = {"serviceMonitor": True, "alerts": True, "dashboard": True}
    objects = render({"monitoring": monitoring, "tls": {"enabled": False}})
    (endpoint,) = objects["ServiceMonitor", "reflexd"]["spec"]["endpoints"]
    (group,) = objects["PrometheusRule", "reflexd"]["spec"]["groups"]
    for rule in group["rules"]:
        jobs = re.findall(r'\bjob="([^"]*)"', rule["expr"])
        assert set(jobs) == {endpoint["relabelings"][0]["replacement"]}
    assert (
        json.loads(objects["ConfigMap", "reflexd-dashboard"]["data"]["reflexd.json"])
        == DASHBOARD
    )
