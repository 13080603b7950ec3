"""Run the Codex CLI and LangChain against the server, each with an empty home and only loopback in reach.

Codex talks to a model with Gemma 4's vocabulary and template whose replies are dictated, so that one of its calls is
sure to be cut off. LangChain talks to `gemlet serve` with the tests' chat model and embedder. This needs Linux, the
tests' packages, and the clients, installed beforehand in places of their own:
    npm install --prefix FOLDER @openai/codex
    pip install langchain-openai langchain-ollama numpy
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import harness

sys.path.insert(0, str(Path(__file__).parents[1]))
from gemlet.server import request_log
from tests import downloads
from tests.cluster.sealing import is_sealed, raise_loopback, sealed
from tests.grammar.wishful import Wishful
from tests.server.serving import KEY, in_process, in_thread
from tests.tiny import Tiny
from tests.tokenizer.vocabularies import from_gguf

CONTEXT = 16384
# The guide's settings, and then those that keep Codex from calling its maker.
CODEX_CONFIG = """
model = "gemma"
model_provider = "gemlet"
model_context_window = {context}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.gemlet]
name = "gemlet"
base_url = "{url}/v1"
env_key = "GEMLET_API_KEY"
wire_api = "responses"
stream_idle_timeout_ms = 1800000
"""

LANGCHAIN = """
import sys
from importlib.metadata import version
from typing import Literal

import pydantic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url, key, name, embedder = sys.argv[1:]
print(*(f"{package} {version(package)}" for package in ("langchain-core", "langchain-openai", "langchain-ollama")))
openai = {"base_url": f"{url}/v1", "api_key": key}
ollama = {"base_url": url, "client_kwargs": {"headers": {"Authorization": f"Bearer {key}"}}}
chat = {"model": name, "temperature": 0, "max_tokens": 40, **openai}
vectors = OpenAIEmbeddings(model=embedder, check_embedding_ctx_length=False, **openai)
clients = {
    "chat completions": (ChatOpenAI(**chat), vectors),
    "responses": (ChatOpenAI(use_responses_api=True, **chat), vectors),
    "ollama": (
        ChatOllama(model=name, temperature=0, num_predict=40, **ollama),
        OllamaEmbeddings(model=embedder, **ollama),
    ),
}


class Paint(pydantic.BaseModel):
    "Records a colour."

    colour: Literal["green", "red"]


def overflow(call):
    try:
        call("word " * 2000)
    except Exception as error:
        return type(error).__name__, isinstance(error, ContextOverflowError), "prompt is too long" in str(error)


for label, (model, embeddings) in clients.items():
    store = InMemoryVectorStore.from_texts(["Cats eat fish.", "The lighthouse is painted green."], embeddings)
    (found,) = store.similarity_search("灯塔是什么颜色？", k=1)
    question = f"{found.page_content} What colour is the lighthouse?"
    answer = "".join(chunk.text for chunk in model.stream(question))
    paint = model.with_structured_output(Paint).invoke(question)
    errors = [overflow(model.invoke), overflow(lambda text: list(model.stream(text)))]
    print(f"{label}: {answer!r}, {paint!r}, {errors}")
    assert "green" in answer.lower() and isinstance(paint, Paint)
    # langchain-ollama has no class for an overflow.
    assert all(worded and (known or label == "ollama") for _, known, worded in errors)
"""


class Dictated(Wishful):
    """Gives the next of its `replies` to each request, and the last one from then on."""

    def __init__(self, folder: Path, *replies: list[str]) -> None:
        vocabulary = downloads.llama_cpp_source() / "models" / "ggml-vocab-gemma-4.gguf"
        super().__init__(Tiny(folder), "gemma4-dense", from_gguf(vocabulary))
        self.model.engine.config = replace(self.model.engine.config, context=CONTEXT)
        self.replies, self.prompts, self._job = list(replies), [], None

    def _logits(self, hidden):
        if (job := self.model.engine._jobs[0]) is not self._job:
            self._job = job
            self.prompts.append(self.tokenizer.decode(job.sequence.tokens.tolist()))
            self.says(*(self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]))
        return super()._logits(hidden)


def run_client(command: list[object], home: Path, given: str = "") -> tuple[int, str]:
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "GEMLET_API_KEY": KEY, "LANGSMITH_TRACING": "false"}
    done = subprocess.run(
        list(map(str, command)), input=given, capture_output=True, text=True, cwd=home, env=environment, timeout=600
    )
    return done.returncode, done.stderr + done.stdout


def codex(program: Path, home: Path, folder: Path) -> dict[str, bool]:
    def call(command: str) -> list[str]:
        return ["<|tool_call>", "call:exec_command{cmd:", '<|"|>', command, '<|"|>', "}", "<tool_call|>", "<turn|>"]

    done = ["Done.", "<turn|>"]
    # The server cuts off a call that only repeats a word. Digits take four times as many tokens as Codex reckons.
    dictated = Dictated(folder, call("echo" + " again" * 200), call("echo $((6 * 7))0"), done, call("seq 2200"), done)
    with in_thread(dictated.model, keys=[KEY]) as server:
        (home / ".codex").mkdir()
        (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=server.url, context=CONTEXT))
        print(run_client([program, "--version"], home)[1].splitlines()[-1], flush=True)

        def turn(prompt: str, *options: str) -> tuple[int, str]:
            status, output = run_client([program, "exec", "--skip-git-repo-check", *options, "-"], home, prompt)
            print(f"Codex exited with {status}:", *(line[:160] for line in output.splitlines()[-8:]), sep="\n  ")
            return status, output

        cut = turn("Say it again.")
        after_cut = turn("Multiply.", "resume", "--last")
        history = dictated.prompts[-1]
        full = turn("Count.", "resume", "--last")
        # The setting stands for /compact, which only the interactive program has.
        after_full = turn("Go on.", "-c", "model_auto_compact_token_limit=1", "resume", "--last")
    return {
        "Codex gets half of a call": "failed to parse function arguments" in cut[1],
        "Codex sends it back, and runs the next": after_cut[0] == 0 and "again again" in history and "\n420" in history,
        "Codex knows an overflow": "ran out of room" in full[1],
        "Codex compacts the session and goes on": after_full[0] == 0 and "context compacted" in after_full[1],
    }


def langchain(python: Path, home: Path) -> dict[str, bool]:
    options = ["--embedder", downloads.minilm(), "--context", 512, "--threads", 1]
    with in_process(downloads.smollm(), *options) as server:
        names = [downloads.smollm().name, downloads.minilm().name]
        status, output = run_client([python, "-c", LANGCHAIN, server.url, KEY, *names], home)
        print(output, server.log(), sep="\n", flush=True)
    return {"LangChain searches, answers, fills a class and knows an overflow": status == 0}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--codex", type=Path, help="the program, in FOLDER/node_modules/.bin")
    parser.add_argument("--python", type=Path, help="that of LangChain's environment")
    arguments = parser.parse_args()
    if not (arguments.codex or arguments.python):
        parser.error("give --codex, --python or both")
    if not is_sealed():
        for fetch in (downloads.llama_cpp_source, downloads.smollm, downloads.minilm):
            fetch()
        return subprocess.run(sealed(*sys.argv)).returncode
    raise_loopback()
    request_log.show()
    results = {}
    with harness.empty_home() as folder:
        if arguments.codex:
            with tempfile.TemporaryDirectory() as home:
                results |= codex(arguments.codex.absolute(), Path(home), folder)
        if arguments.python:
            with tempfile.TemporaryDirectory() as home:
                results |= langchain(arguments.python.absolute(), Path(home))
    for claim, passed in results.items():
        print("ok    " if passed else "FAILED", claim)
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
