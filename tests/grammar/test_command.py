"""`gemlet run --schema`."""

import json
import subprocess
import sys

import pytest


def run(model, schema):
    arguments = ["run", "Is snow white?", "--model", model, "--schema", schema, "--threads", "1"]
    command = [sys.executable, "-c", "from gemlet.cli import main; raise SystemExit(main())", *arguments]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)


def test_the_reply_fits_the_file(smollm, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"enum": [{"white": true}, {"white": false}]}', "utf-8-sig")
    assert json.loads(run(smollm, path).stdout) in ({"white": True}, {"white": False})


@pytest.mark.parametrize(("content", "words"), [(None, "cannot be read"), (b"\xff{", "not JSON"), (b"[]", "object")])
def test_a_bad_file_is_named_before_a_model_is_loaded(tmp_path, content, words):
    path = tmp_path / "schema.json"
    if content:
        path.write_bytes(content)
    result = run(tmp_path / "no-model", path)
    assert result.returncode
    assert words in result.stderr
