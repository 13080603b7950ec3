"""The dashboard and the alert rules in deploy/, checked by promtool and against a real server's metrics."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.serving import in_process

pytestmark = pytest.mark.programs

DEPLOY = Path(__file__).parents[2] / "deploy"


def promtool(*arguments: object, text: str = "") -> tuple[int, str]:
    done = subprocess.run(["promtool", *map(str, arguments)], input=text, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def queries() -> list[str]:
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    return [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]


def test_every_alert_has_a_unit_test_and_passes_it():
    rules, tests = ((DEPLOY / name).read_text() for name in ("alerts.yml", "alerts.test.yml"))
    assert set(re.findall(r"alert: (\w+)", rules)) == set(re.findall(r"alertname: (\w+)", tests))
    status, output = promtool("test", "rules", DEPLOY / "alerts.test.yml")
    assert status == 0, output


def test_the_rules_and_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries())]
    (path := tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    status, output = promtool("check", "rules", path, DEPLOY / "alerts.yml")
    assert status == 0, output


def test_the_server_reports_every_metric_and_label_that_they_use(smollm):
    with in_process(smollm) as server:
        http = server.http
        http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})
        text = http.get("/metrics").text
    assert promtool("check", "metrics", text=text) == (0, "")
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    labels = {sample.name: {"job", "instance", *sample.labels} for sample in samples}
    for query in queries() + re.findall(r"expr:(.*?)for:", (DEPLOY / "alerts.yml").read_text(), re.DOTALL):
        used = set(
            re.findall(r"(\w+)[=!]~?\"", query) + re.findall(r"\w+", " ".join(re.findall(r"by (\(.*?\))", query)))
        )
        for name in re.findall(r"(?:gemlet|process)_\w+", query):
            assert used <= labels[name], query
