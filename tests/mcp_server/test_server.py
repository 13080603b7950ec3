"""`gemlet mcp`, through the official client: in this process, and once as a real one over stdio."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters

from gemlet import documents
from gemlet.cli import main
from gemlet.cli.options import Loading
from gemlet.documents.qa.reader import Reader
from gemlet.documents.retrieval.members import Opener
from gemlet.mcp import library, tools
from tests.cli.conftest import cli  # noqa: F401 (a fixture)
from tests.documents.qa.conftest import EXAMPLES, credulous, noise, random_folder, told  # noqa: F401 (fixtures)


@pytest.fixture
def folder(tmp_path) -> Path:
    (root := tmp_path / "papers" / "old").mkdir(parents=True)
    (root / "parking.txt").write_text("Parking costs 40 euros a month.")
    (root.parent / "合同.md").write_text("# 违约责任\n\n乙方应在30日内支付违约金。")
    return root.parent


class Agent:
    def __init__(self, client: Client) -> None:
        self.client = client

    async def __call__(self, tool: str, **arguments) -> dict:
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def error(self, tool: str, **arguments) -> str:
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text


@pytest.fixture
def session(monkeypatch):
    """`@session(ARGUMENTS)` runs the command, with the decorated function as its client in place of stdio."""

    def start(*arguments):
        def run(talk) -> None:
            async def connect(server) -> None:
                with anyio.fail_after(120):
                    async with Client(server) as client:
                        await talk(Agent(client))

            monkeypatch.setattr(tools.MCPServer, "run", lambda server: anyio.run(connect, server))
            assert main(["mcp", *map(str, arguments)]) == 0

        return run

    return start


def files_of(found: dict) -> list[str]:
    return [Path(passage["file"]).name for passage in found["passages"]]


def test_over_stdio_it_searches_and_reads_without_a_model(folder, tmp_path):
    shutil.copy(EXAMPLES / "contracts" / "lease.pdf", folder)
    arguments = ["-m", "gemlet", "mcp", str(folder), "-m", str(tmp_path / "missing.gguf")]

    async def talk() -> None:
        process = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        async with Client(process) as client:
            listed, agent = (await client.list_tools()).tools, Agent(client)
            assert [tool.name for tool in listed] == ["search", "read", "ask"]
            assert all(tool.annotations.read_only_hint for tool in listed)
            [hit] = (await agent("search", query="违约金何时支付"))["passages"]
            assert hit["file"] == str(folder / "合同.md") and "违约责任" in hit["location"]
            hit = (await agent("search", query="repairs", path="lease.pdf"))["passages"][0]
            first = (await agent("read", path=hit["file"], start=hit["start"]))["passages"][0]
            assert hit["page"] and first == {name: hit[name] for name in ("page", "location", "text")}
            assert "missing.gguf" in await agent.error("ask", question="Who pays?")

    anyio.run(talk)


@pytest.mark.parametrize("status", [0, -signal.SIGINT])
def test_stdout_holds_only_the_protocol_until_the_end_of_input_or_ctrl_c(folder, status):
    noisy = (
        "import os, gemlet.mcp.library as m, gemlet.__main__ as g; check = m.check_query; "
        "m.check_query = lambda query: (print('stray'), os.write(1, b'raw'), check(query)); exit(g.main())"
    )
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    messages = [
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "search", "arguments": {"query": "parking"}}},
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", noisy, "mcp", folder], text=True, **pipes) as process:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0"} | message), file=process.stdin, flush=True)
            if "id" in message:
                assert json.loads(process.stdout.readline())["id"] == message["id"]
        if status:
            process.send_signal(signal.SIGINT)
            process.wait(60)
        rest, errors = process.communicate(timeout=60)
    assert (rest, process.returncode) == ("", status) and "stray" in errors and "raw" in errors


def test_nothing_outside_the_paths_is_reached(session, folder, tmp_path):
    (outside := tmp_path / "papers-private").mkdir()
    (folder / ".git").mkdir()
    secrets = [outside / "secret.txt", folder / ".secret.txt", folder / ".git" / "notes.txt", folder / "id.key"]
    for number, secret in enumerate(secrets):
        secret.write_text("The password is swordfish.")
        (folder / f"link{number}.txt").symlink_to(secret)
    (folder / "door").symlink_to(outside)
    (folder / "alias.txt").symlink_to(folder / "old" / "parking.txt")
    os.mkfifo(folder / "pipe.txt")
    (single := outside / "named.txt").write_text("This one was named.")
    refused = [*map(str, secrets), *(f"link{number}.txt" for number in range(4)), "secret.txt", "door/secret.txt"]
    refused += ["../papers-private/secret.txt", "old/../../papers-private", "door", "..", "/", ".git", "pipe.txt"]
    refused += [str(outside), str(outside / "absent.txt"), "a\0b", "x" * 3000]

    @session(folder, single)
    async def _(agent):
        listing = await agent("read")
        assert listing["files"] == [str(folder / "old" / "parking.txt"), str(folder / "合同.md"), str(single)]
        assert any("links that lead out of the documents (4)" in warning for warning in listing["warnings"])
        assert files_of(await agent("search", query="password swordfish")) == []
        for path in refused:
            for tool, more in [("read", {}), ("search", {"query": "password"}), ("ask", {"question": "What?"})]:
                assert "is not among the documents" in await agent.error(tool, path=path, **more)
        for path in ("old/parking.txt", "papers/old/parking.txt", "alias.txt"):
            assert (await agent("read", path=path))["path"] == str(folder / "old" / "parking.txt")
        single.unlink()
        single.symlink_to(secrets[0])
        folder.rename(tmp_path / "moved")
        folder.symlink_to(outside)
        assert (await agent("read"))["files"] == []
        assert "has become a link" in await agent.error("search", query="password")


@pytest.mark.parametrize("settled", [False, True])
def test_changes_are_picked_up_and_unchanged_files_are_opened_once(session, folder, monkeypatch, settled):
    opened, open_files = [], Opener.open
    monkeypatch.setattr(Opener, "open", lambda *arguments: opened.append(1) or open_files(*arguments))
    monkeypatch.setattr(library, "_SETTLED_NS", -(10**18) if settled else 10**18)

    @session(folder)
    async def _(agent):
        for _ in range(2):
            assert files_of(await agent("search", query="parking")) == ["parking.txt"]
        assert len(opened) == (1 if settled else 2)
        (folder / "old" / "parking.txt").write_text("Bicycles are free.")
        (folder / "new.txt").write_text("Parking is abolished.")
        assert files_of(await agent("search", query="parking")) == ["new.txt"]
        assert files_of(await agent("search", query="bicycles", path="old")) == ["parking.txt"]
        (folder / "new.txt").unlink()
        assert files_of(await agent("search", query="parking")) == []


def test_a_long_document_or_list_comes_in_parts_that_make_up_the_whole(session, folder, monkeypatch):
    (long := folder / "long.txt").write_text("".join(f"第{n}段 Paragraph number {n}.\n\n" for n in range(1500)))
    lease = shutil.copy(EXAMPLES / "contracts" / "lease.pdf", folder)

    async def parts(agent, field: str, **arguments) -> list[list]:
        found, start = [], 0
        while start is not None:
            page = await agent("read", start=start, **arguments)
            found, start = [*found, page[field]], page["next_start"]
        return found

    @session(folder)
    async def _(agent):
        texts = [[one["text"] for one in part] for part in await parts(agent, "passages", path="long.txt")]
        assert sum(texts, []) == [passage.text for passage in documents.read(long).passages]  # noqa: RUF017
        assert len(texts) > 2 and max(len("".join(part)) for part in texts) <= library.MOST_READ
        last = documents.read(lease).passages[-1].page
        assert {one["page"] for one in (await agent("read", path="lease.pdf", page=last))["passages"]} == {last}
        assert f"is {last}." in await agent.error("read", path="lease.pdf", page=last + 1)
        assert "no page numbers" in await agent.error("read", path="long.txt", page=1)
        assert "must be below" in await agent.error("read", path="long.txt", start=10**6)
        monkeypatch.setattr(library, "MOST_READ", 1)
        assert await parts(agent, "files") == [[str(file)] for file in documents.loader.find_files(folder)]


def test_what_could_not_be_read_is_said_each_time(session, folder, monkeypatch):
    (folder / "broken.pdf").write_bytes(b"%PDF-1.7 nothing")
    (folder / "program.exe").write_bytes(b"MZ")
    (folder / os.fsdecode(b"\xba\xcf.txt")).write_text("A name in GBK.")

    @session(folder)
    async def _(agent):
        for _ in range(2):
            found = await agent("search", query="GBK")
            broken, passed_over = found["warnings"]
            assert broken.count("broken.pdf") == 1 and "program.exe" in passed_over
        assert (await agent("read", path=found["passages"][0]["file"]))["passages"][0]["text"] == "A name in GBK."
        assert broken in await agent.error("read", path="broken.pdf")
        assert broken in await agent.error("ask", question="Why?", path="broken.pdf")
        assert "no letters" in await agent.error("search", query="?!")
        assert "4096" in await agent.error("search", query="x" * 5000)
        monkeypatch.setattr(tools, "MOST_WARNINGS", 1)
        assert "1 more" in (await agent("search", query="GBK"))["warnings"][1]


def test_ask_loads_the_model_once_and_cites(session, folder, noise, told, credulous, monkeypatch):  # noqa: F811
    loads = []
    monkeypatch.setattr(Loading, "load", lambda *arguments, **options: loads.append(1) or noise)
    told(lambda prompt: "Parking costs 40 euros a month.")
    (folder / "broken.pdf").write_bytes(b"%PDF-1.7 nothing")

    @session(folder)
    async def _(agent):
        await agent("search", query="parking")
        assert not loads
        for path in ("old", ""):
            answer = await agent("ask", question="What does parking cost?", path=path)
            assert answer["found"] and "40 euros" in answer["answer"] and answer["model"] == noise.name
            [citation] = answer["citations"]
            assert Path(citation["file"]).read_text() == citation["quote"]
        assert len(loads) == 1 and "Not read" in answer["coverage"] and "broken.pdf" in answer["warnings"][0]


def test_long_work_reports_progress_lets_other_calls_by_and_is_cancelled(session, folder, noise, monkeypatch):  # noqa: F811
    stopped, reports = threading.Event(), []

    def endless(reader, question, on_progress):
        assert not threading.current_thread().daemon  # the process must wait for it to leave the kernels
        try:
            while not stopped.wait(0.01):
                on_progress("prompt", 5, 9)
            yield
        finally:
            stopped.set()

    monkeypatch.setattr(Loading, "load", lambda *arguments, **options: noise)
    monkeypatch.setattr(Reader, "ask_stream", endless)
    monkeypatch.setattr(tools, "_PROGRESS_SECONDS", 0.01)

    @session(folder)
    async def _(agent):
        reading = anyio.Event()

        async def on_progress(progress, total, message) -> None:
            reports.append(progress)
            if message == "The model is reading: 5 of 9" and len(reports) > 2:
                reading.set()

        async with anyio.create_task_group() as group:
            group.start_soon(agent.client.call_tool, "ask", {"question": "Why?"}, None, on_progress)
            await reading.wait()
            assert files_of(await agent("search", query="parking")) == ["parking.txt"]
            group.cancel_scope.cancel()
        assert await anyio.to_thread.run_sync(stopped.wait, 60)
        assert reports == sorted(set(reports))


def test_a_missing_path_or_sdk_is_refused_at_the_start(cli, folder, monkeypatch):  # noqa: F811
    assert "There is no file or folder" in cli.error("mcp", folder / "absent")
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert "gemlet[mcp]" in cli.error("mcp", folder)
