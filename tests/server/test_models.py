"""Several models in one server: which one a name gets, and when each is loaded and unloaded."""

import asyncio
import json
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import openai
import pytest

import gemlet
from gemlet import hub
from gemlet.backends.native import NativeBackend
from gemlet.cli import main
from gemlet.errors import GemletError
from gemlet.planning.sizes import KIB
from gemlet.server import Settings
from gemlet.server.app import loading_app
from gemlet.server.catalog import offers_of
from gemlet.server.errors import ApiError
from gemlet.server.guards import replaying
from gemlet.server.model_pool import FairLock
from gemlet.server.model_source import Claim, Source
from gemlet.server.settings import parse_keep_alive
from tests.server.downloaded import (
    ASK,
    EMBEDDER,
    GREEDY,
    LAYOUTS,
    downloaded,
    mock_hub,
    ollama_folder,
    on_demand,
    reply_alone,
    source_of,
)
from tests.server.serving import KEY, in_process, in_thread, wait_for

__all__ = ["downloaded", "mock_hub", "ollama_folder"]

FIRST, SECOND, THIRD = LAYOUTS


def ask(server, name):
    reply = server.openai.chat.completions.create(model=name, messages=ASK, extra_body=GREEDY)
    return reply.model, reply.choices[0].message.content


def loaded(server):
    return {card["id"] for card in server.http.get("/v1/models").json()["data"] if card["loaded"]}


@pytest.fixture
def room_for(downloaded, monkeypatch):
    """Limits the server's memory to what so many of the models need, and returns that."""

    def limit(count):
        monkeypatch.setenv("GEMLET_CACHE_MEMORY", "1M")
        claims = sorted(source_of(downloaded[name]).claim(1 << 40).total for name in LAYOUTS)
        budget = sum(claims[-count:]) // KIB + 1
        assert budget * KIB < sum(claims[: count + 1])
        monkeypatch.setenv("GEMLET_MEMORY", f"{budget}K")
        return budget * KIB

    return limit


def test_a_known_name_gets_its_model_and_any_other_the_default(downloaded, mock_hub, tmp_path):
    alone = {name: reply_alone(downloaded[name]) for name in LAYOUTS}
    assert len(set(alone.values())) == 3
    shutil.copytree(downloaded[SECOND], tmp_path / "here")  # in the server's working folder
    paths = [str(downloaded[SECOND]), "here", "./here", f"../{tmp_path.name}/here", "~", "/", "a\0b", "x" * 10_000]
    meant = {FIRST: FIRST, SECOND: SECOND, "gemma2:2b": SECOND, "google/gemma-2-2b-it": SECOND, "me/mine:latest": THIRD}
    meant |= dict.fromkeys(["gpt-4o", "anthropic/claude-sonnet-4", "", *paths], FIRST)
    with on_demand(downloaded) as server:
        assert loaded(server) == {FIRST}
        for name, expected in meant.items():
            assert ask(server, name) == (expected, alone[expected]), name
        cards = {card.id: card.task for card in server.openai.models.list()}
        assert list(cards) == [FIRST, EMBEDDER, SECOND, THIRD] and cards[EMBEDDER] == "embedding"
        assert loaded(server) == set(LAYOUTS)
    assert not mock_hub.requests


ROUTES = {
    "/v1/chat/completions": {"messages": ASK},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a", "stream": True},
    "/v1/messages": {"messages": ASK, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": ASK},
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [9]},
    "/api/chat": {"messages": ASK},
    "/api/generate": {},
    "/api/embed": {"input": "a"},
    "/api/show": {},
}


def test_a_model_that_is_not_on_disk_is_a_404_on_every_route_and_is_not_downloaded(downloaded, mock_hub):
    with on_demand(downloaded) as server:
        for name in ("gemma-4-31b", "gemma4:31b"):
            answers = [server.http.post(path, json=body | {"model": name}) for path, body in ROUTES.items()]
            for answer in (*answers, server.http.get(f"/v1/models/{name}")):
                assert answer.status_code == 404 and "`gemlet pull gemma-4-31b`" in answer.text, answer.url
    assert not mock_hub.requests


def test_an_app_round_a_loaded_model_offers_no_other_and_never_closes_it(downloaded):
    with gemlet.load(downloaded[FIRST], threads=1) as model, in_thread(model) as server:
        assert ask(server, "gemma3:1b") == ask(server, "any") == ("gemlet", reply_alone(downloaded[FIRST]))
        with pytest.raises(openai.NotFoundError, match=f"`-m {SECOND}`"):
            ask(server, SECOND)
        server.http.post("/api/generate", json={"keep_alive": 0})
        server.http.post("/api/generate", json={"keep_alive": 0, "prompt": "a", "options": {"num_predict": 1}})
        assert [card.id for card in server.openai.models.list()] == ["gemlet"] and not model.closed


def test_an_embedder_is_loaded_by_name_and_none_stands_in(downloaded):
    with on_demand(downloaded) as server, gemlet.load_embedder(downloaded[EMBEDDER], 1) as embedder:
        found = server.http.post("/v1/embeddings", json={"model": EMBEDDER, "input": "it"}).json()
        assert np.array_equal(np.float32(found["data"][0]["embedding"]), embedder.embed("it"))
        assert server.http.post("/v1/embeddings", json={"model": "any", "input": "it"}).status_code == 404
        assert server.http.post("/v1/embeddings", json={"model": FIRST, "input": "it"}).status_code == 400
        with pytest.raises(openai.BadRequestError, match="embedding model"):
            ask(server, EMBEDDER)


def test_an_embedder_takes_pages_from_a_lone_model_and_not_its_place(downloaded, monkeypatch):
    chat = source_of(downloaded[FIRST]).claim(1 << 40)
    embedder = replace(source_of(downloaded[EMBEDDER]), is_embedder=True).claim(1 << 40)
    monkeypatch.setenv("GEMLET_MEMORY", f"{(chat.fixed + embedder.fixed + chat.pages // 2) // KIB}K")
    with on_demand(downloaded) as server:
        assert server.http.post("/v1/embeddings", json={"model": EMBEDDER, "input": "it"}).status_code == 200
        assert loaded(server) == {FIRST, EMBEDDER} and ask(server, FIRST)[0] == FIRST
        assert server.service.pool.engines()[0].page_budget <= chat.pages // 2


def test_the_least_recently_used_model_makes_room_and_pages_stay_within_the_budget(downloaded, room_for):
    budget = room_for(2)
    with on_demand(downloaded) as server:
        service = server.service
        with service.hold(FIRST) as (_, first):
            alone = first.engine.page_budget
        ask(server, SECOND)
        with service.hold(SECOND) as (_, second):
            fixed = sum(source_of(downloaded[name]).claim(budget).fixed for name in (FIRST, SECOND))
            assert fixed + first.engine.page_budget + second.engine.page_budget + (2 << 20) <= budget
        ask(server, FIRST)
        ask(server, THIRD)
        assert loaded(server) == {FIRST, THIRD} and second.closed and not first.closed
        server.http.post("/api/generate", json={"model": THIRD, "keep_alive": 0})
        wait_for(lambda: first.engine.page_budget == alone)


def test_a_model_in_use_stays_and_its_new_requests_wait_their_turn(downloaded, room_for):
    room_for(1)
    order, asked = [], threading.Event()
    with on_demand(downloaded) as server, ThreadPoolExecutor() as pool:

        def use(name, waiting=lambda: None):
            with server.service.hold(name, left=waiting):
                order.append(name)

        with server.service.hold(FIRST, give_way=asked.set) as (_, model):
            others = [pool.submit(use, SECOND)]
            assert asked.wait(60)
            others.append(pool.submit(use, FIRST, (queued := threading.Event()).set))
            assert queued.wait(60) and not order
            assert model.chat(ASK, **GREEDY).text == reply_alone(downloaded[FIRST])
        [other.result() for other in others]
        assert order == [SECOND, FIRST] and model.closed


def test_a_client_that_stops_waiting_costs_no_model_its_place(downloaded, room_for):
    room_for(1)
    with on_demand(downloaded) as server, server.service.hold(FIRST, give_way=(asked := threading.Event()).set):
        with pytest.raises(ApiError, match="left"), server.service.hold(SECOND, left=asked.is_set):
            pass
        assert ask(server, FIRST)[0] == FIRST and loaded(server) == {FIRST}


def test_models_that_come_and_go_give_their_own_replies_and_never_compute_at_once(downloaded, room_for, monkeypatch):
    alone = {name: reply_alone(downloaded[name]) for name in LAYOUTS}
    step, stepping = NativeBackend.step, threading.Lock()

    def exclusive(*arguments):
        assert stepping.acquire(blocking=False)
        try:
            return step(*arguments)
        finally:
            stepping.release()

    monkeypatch.setattr(NativeBackend, "step", exclusive)
    room_for(2)
    names = [*LAYOUTS] * 4
    with on_demand(downloaded) as server, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda name: ask(server, name), names)) == [(name, alone[name]) for name in names]
        assert server.metric("gemlet_models_loaded") == 2


def test_an_embedder_takes_turns_with_the_models(downloaded):
    with on_demand(downloaded) as server, ThreadPoolExecutor() as pool:
        body, lock = {"model": EMBEDDER, "input": "it"}, server.service.pool.step_lock
        with lock:
            answers = [pool.submit(server.http.post, "/v1/embeddings", json=body), pool.submit(ask, server, FIRST)]
            wait_for(lambda: len(lock._queue) == 3)
        assert answers[0].result().status_code == 200 and answers[1].result()[1] == reply_alone(downloaded[FIRST])


def test_a_client_that_stops_reading_lets_go_of_its_model(downloaded, monkeypatch, caplog):
    monkeypatch.setattr("gemlet.server.events.STALLED_SECONDS", 0.01)
    app = loading_app(offers_of(source_of(downloaded[FIRST])), Settings(), "none", None)
    scope = {"type": "http", "method": "POST", "path": "/api/chat", "query_string": b"", "headers": []}

    async def send(message):
        if message["type"] == "http.response.body":
            await asyncio.Future()  # as with full buffers

    receive = replaying(json.dumps({"messages": ASK, "options": GREEDY}).encode(), asyncio.Future)
    with caplog.at_level("INFO", "gemlet.server"):
        asyncio.run(asyncio.wait_for(app(scope, receive, send), 60))
    assert [one.requests for one in app.state.service.pool.residents()] == [0]
    assert "200 cause=client_stalled" in caplog.text


def test_an_image_starts_no_download_for_a_model_that_a_client_chose(downloaded, mock_hub, tmp_path):
    assert main(["convert", str(downloaded[FIRST]), str(tmp_path / "g.gguf"), "--type", "f32", "--no-check"]) == 0
    mock_hub.repositories["me/seeing"] = {"g-F32.gguf": (tmp_path / "g.gguf").read_bytes(), "mmproj-g.gguf": b"?"}
    hub.resolve("me/seeing")
    mock_hub.requests.clear()
    with on_demand(downloaded) as server:
        answer = server.http.post("/api/generate", json={"model": "me/seeing", "prompt": "a", "images": ["AAAA"]})
    assert answer.status_code == 400 and "gemlet pull me/seeing" in answer.text and not mock_hub.requests


def test_an_idle_model_is_unloaded_but_not_one_that_the_operator_named(downloaded):
    with on_demand(downloaded, idle_seconds=0.05) as server:
        with server.service.hold(SECOND) as (_, model):
            assert loaded(server) == {FIRST, SECOND}
        wait_for(lambda: model.closed)
        assert loaded(server) == {FIRST} and ask(server, SECOND)[0] == SECOND


def test_a_model_that_cannot_load_is_an_error_of_its_own_requests_alone(downloaded, monkeypatch):
    (downloaded[THIRD] / "tokenizer.json").write_bytes(b"?" * (downloaded[THIRD] / "tokenizer.json").stat().st_size)
    with on_demand(downloaded) as server:
        for path in ("/v1/chat/completions", "/api/show"):
            answer = server.http.post(path, json={"model": THIRD, "messages": ASK})
            assert answer.status_code == 503 and "tokenizer.json" in answer.text
            assert str(downloaded[THIRD].parent) not in answer.text
        monkeypatch.setenv("GEMLET_MEMORY", "1M")
        monkeypatch.setattr(Source, "claim", lambda self, budget: Claim(1 << 40, 1 << 40, 0, generates=True))
        answer = server.http.post("/v1/chat/completions", json={"model": SECOND, "messages": ASK})
        assert answer.status_code == 503 and "of memory" in answer.text
        assert loaded(server) == {FIRST} and ask(server, FIRST)[0] == FIRST


def test_a_thread_that_asks_for_the_lock_again_goes_behind_those_that_wait():
    lock, order = FairLock(), []

    def take(name):
        with lock:
            order.append(name)

    with lock:
        (other := threading.Thread(target=take, args=("other",))).start()
        wait_for(lambda: len(lock._queue) == 2)
    take("again")
    other.join()
    assert order == ["other", "again"]


def test_durations_are_read_as_ollama_reads_them():
    times = {0: 0, "0": 0, "0s": 0, 1.5: 1.5, "90": 90, "5m": 300, "1h30m": 5400, "1.5h": 5400, "250ms": 0.25}
    for given, seconds in (times | dict.fromkeys([-1, "-1", "-1m"], math.inf)).items():
        assert parse_keep_alive(given) == seconds
    for given in ("", "5 minutes", "m", "1d", "nan", "1s" * 100):
        with pytest.raises(GemletError, match="such as 30s"):
            parse_keep_alive(given)


def test_the_command_serves_each_model_that_it_is_given_and_ps_lists_them(downloaded, tmp_path, capsys):
    own = shutil.copytree(downloaded[THIRD], tmp_path / "own")
    with in_process(FIRST, "-m", own, "--only", "--keep-alive", "1h", "--threads", 1, "--context", 512) as server:
        assert [ask(server, name) for name in ("any", "own")] == [
            (FIRST, reply_alone(downloaded[FIRST])),
            ("own", reply_alone(own)),
        ]
        with pytest.raises(openai.NotFoundError, match="does not offer"):
            ask(server, SECOND)
        ps = ["ps", "--port", server.url.rpartition(":")[2]]
        assert main([*ps, "--api-key", KEY]) == 0
        rows = [row.split() for row in capsys.readouterr().out.splitlines()[1:]]
        assert [(row[0], *row[3:8]) for row in rows] == [
            (name, "512", "0", "in", "60", "min") for name in (FIRST, "own")
        ]
        assert main([*ps, "--api-key", KEY, "--json"]) == 0 and len(json.loads(capsys.readouterr().out)) == 2
        assert main(ps) == 1 and "A valid key is needed" in capsys.readouterr().err
    assert main(ps) == 1 and "No server answers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-m", "gemma-4-31b", "-m", "gemma-4-31b"], "Two models are called"),
        (["--keep-alive", "soon"], "such as 30s"),
        (["--only", "--allow-pull"], "give one of them"),
        (["--replicas", "2", "--allow-delete"], "do not work with --replicas"),
        (["--adapter", "nowhere", "-m", "gemma-4-31b"], "no adapter at"),
    ],
)
def test_options_that_cannot_work_are_refused_before_any_download(mock_hub, capsys, options, cause):
    assert main(["serve", "--port", "0", *options]) == 1
    assert cause in capsys.readouterr().err and not mock_hub.requests
