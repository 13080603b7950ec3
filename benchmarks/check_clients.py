"""Run LlamaIndex and lm-eval once each against gemlet serve. Nothing is downloaded.

They have many dependencies, so they run in an environment of their own:
    pip install llama-index-core llama-index-llms-openai-like 'lm-eval[api]' transformers
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import harness

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.server.serving import KEY, in_process

LLAMA_INDEX = """
import sys
from llama_index.core import Document, SummaryIndex
from llama_index.llms.openai_like import OpenAILike

llm = OpenAILike(model="gemlet", api_base=sys.argv[1], is_chat_model=True, temperature=0, max_tokens=24)
index = SummaryIndex.from_documents([Document(text="The lighthouse is painted green.")])
print(index.as_query_engine(llm=llm, streaming=True).query("What colour is the lighthouse?"))
"""

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Rome", "Paris"], "answer": 1},
    {"question": "One, two, three,", "choices": ["four", "nine"], "answer": 0},
]


def llama_index(python: Path, url: str) -> bool:
    answer = harness.run([python, "-c", LLAMA_INDEX, f"{url}/v1"]).output
    print(f"LlamaIndex: {answer.strip()}", flush=True)
    return "green" in answer.lower()


def lm_eval(python: Path, url: str, model: Path, folder: Path) -> bool:
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "facts.yaml").write_text(json.dumps(task))
    settings = f"model=gemlet,base_url={url}/v1/completions,tokenizer={model},tokenizer_backend=huggingface"
    options = ["--model_args", settings, "--tasks", folder / "facts.yaml", "--output_path", folder / "out"]
    subprocess.run([python, "-m", "lm_eval", "--model", "local-completions", *options], check=True)
    results = json.loads(next((folder / "out").rglob("results*.json")).read_text())
    return results["results"]["facts"]["acc,none"] == 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a chat model's folder, with its tokenizer")
    parser.add_argument("--python", type=Path, default=sys.executable, help="that of the clients' environment")
    arguments = parser.parse_args()
    os.environ |= {"OPENAI_API_KEY": KEY, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with harness.empty_home() as home, in_process(arguments.model, "--threads", 1) as server:
        passed = [
            llama_index(arguments.python, server.url),
            lm_eval(arguments.python, server.url, arguments.model, home),
        ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
