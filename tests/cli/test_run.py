"""`gemlet run`."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest

import gemlet
from gemlet import hub
from gemlet.cli import main
from gemlet.cli.stdin import Decoder, lines
from tests.cli.screen import Screen
from tests.cli.scripted import CONCLUSION, GREETING, THOUGHT
from tests.media.models import GEMMA3, GEMMA3_TOKENS, part, picture

GREEDY = ("--temperature", 0, "--threads", 1)


def test_only_the_answer_goes_to_stdout(cli, talker):
    assert cli("run", "-m", talker, "Hi") == (f"{GREETING}\n", "")


def test_a_models_name_is_not_taken_for_a_prompt(cli, talker):
    assert "`gemlet chat -m gemma3:1b`" in cli.error("run", "gemma3:1b")
    assert cli("run", "-m", talker, "gemma3:1b").out == f"{GREETING}\n"


def test_json_has_the_fixed_shape(cli, talker):
    report = cli.json("run", "-m", talker, "Hi")
    assert (report["text"], report["finish_reason"], len(report["token_ids"])) == (GREETING, "stop", 3)
    # BOS, three turn markers and the letters.
    prompt_tokens = 4 + len("user\nHi" + "assistant\n")
    assert report["usage"] == {"prompt_tokens": prompt_tokens, "cached_tokens": 0, "completion_tokens": 3}
    assert 0 < report["timings"]["first_token_seconds"] <= report["timings"]["total_seconds"]


def test_a_cut_reply_is_announced(cli, talker):
    out, err = cli("run", "-m", talker, "Hi", "--max-tokens", 1)
    assert out == "Hello\n" and "cut at 1 token;" in err
    assert "filled the context of 30 tokens" in cli("run", "-m", talker, "@", "--context", 30).err


def test_stop_strings_and_log_probabilities(cli, talker):
    assert cli("run", "-m", talker, "Hi", "--stop", "x", "--stop", "界").out == "Hello 世\n"
    rows = cli("run", "-m", talker, "Hi", "--logprobs", 2).err.splitlines()
    assert [(float(row.split()[0]), row.split("'")[1]) for row in rows] == [(0, "Hello"), (0, " 世界"), (0, ".")]


def test_a_model_cannot_steer_the_terminal(cli, talker):
    assert cli("run", "-m", talker, "Hi!").out == "\\x1b[2J\\x9b\n"
    out = cli("run", "-m", talker, "Hi!", "--json").out
    assert out.isascii() and "\x1b" not in out and json.loads(out)["text"] == "\x1b[2J\x9b"


def test_thinking_is_kept_apart_from_the_answer(cli, talker):
    assert cli("run", "-m", talker, "Hi", "--think") == (f"{CONCLUSION}\n", f"{THOUGHT}\n")
    assert cli("run", "-m", talker, "Hi", "--no-think") == (f"{GREETING}\n", "")
    # The channel's name is the first token of the budget.
    report = cli.json("run", "-m", talker, "Hi", "--think-budget", 2)
    assert (report["reasoning"], report["text"]) == ("Let", CONCLUSION)


def test_control_tokens_and_a_suffix_need_their_switches(cli, talker):
    def prompt_tokens(*arguments: str) -> int:
        return cli.json("run", "-m", talker, "--raw", ":", *arguments, given="<turn|>")["usage"]["prompt_tokens"]

    assert prompt_tokens() - prompt_tokens("--control-tokens") == len("<turn|>") - 1
    assert "needs --raw" in cli.error("run", "-m", talker, "Hi", "--control-tokens")
    assert "--suffix uses no chat template" in cli.error("run", "-m", talker, "Hi", "--suffix", "", "--think")
    assert "middle" in cli.error("run", "-m", talker, "Hi", "--suffix", "")


def test_only_a_chat_reply_is_rendered_on_a_terminal(talker, on_screens, monkeypatch):
    def rendered(*arguments: str) -> bool:
        monkeypatch.setattr(sys, "stdout", screen := Screen(12))
        assert main(["run", "-m", str(talker), "--max-tokens", "4", *arguments]) == 0
        return len(screen.lines()) > 2

    monkeypatch.setattr(sys, "stdin", None)
    assert rendered("@") and not rendered("--raw", "@")


def test_a_base_model_or_raw_continues_the_text(cli, talker, base):
    for options in (["-m", base], ["-m", talker, "--raw"]):
        report = cli.json("run", *options, "Say:")
        assert (report["text"], report["usage"]["prompt_tokens"]) == (" raw", len("Say:"))


def test_real_models_answer(cli, gemma_270m, smollm):
    assert cli("run", "-m", gemma_270m, "one, two, three, four,", "--max-tokens", 3, *GREEDY).out == " five, six\n"
    assert "Paris" in cli("run", "-m", smollm, "What is the capital of France?", "--max-tokens", 12, *GREEDY).out


def test_sampling_options_reach_the_model(cli, seeing):
    path = seeing.folder(GEMMA3)
    options = {"temperature": 1.7, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "seed": 5, "max_tokens": 24}
    options |= {"repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": 0.6}
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    expected = gemlet.load(path, 1, kv_type="q8").chat(messages, ignore_eos=True, **options).token_ids
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--ignore-eos", "--kv-type=q8", "--system=Be brief"]
    assert cli.json("run", "-m", path, "Hi", *flags)["token_ids"] == expected


@pytest.mark.parametrize(
    ("given", "question", "joined"),
    [
        (b"text", ["Why?"], "text\n\nWhy?"),
        (b"text\n", ["Why?"], "text\n\nWhy?"),
        (b"a\r\nb\r\n\r\n", ["Why?"], "a\nb\n\nWhy?"),
        (b"text\n", [], "text\n"),
        (b"", ["Why?"], "Why?"),
        *(("合同 a".encode(code), [], "合同 a") for code in ("utf-8-sig", "utf-16", "utf-32")),
    ],
)
def test_piped_text_comes_before_the_prompt(cli, talker, asked, monkeypatch, given, question, joined):
    monkeypatch.setattr("gemlet.cli.stdin._PAUSE", 60)
    cli("run", "-m", talker, *question, given=given)
    assert asked == [[{"role": "user", "content": joined}]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_pipe_may_split_marks_characters_and_line_ends_anywhere(encoding):
    data = "\ufeff合同\r\n\r\n𠮷 a\r\nend".encode(encoding)
    for size in range(1, 6):
        blocks = [*(data[start : start + size] for start in range(0, len(data), size)), b""]
        assert list(lines(map(Decoder().decode, blocks))) == ["合同", "", "𠮷 a", "end"]


@pytest.mark.parametrize("mode", [[], ["--raw"]])
def test_a_pipe_is_read_while_it_arrives_and_gives_the_same_reply(cli, seeing, steps, mode):
    text = "".join(f"Line {number} of a slow report.\n" for number in range(16))
    command = ("run", "-m", seeing.folder(GEMMA3), "Why?", "--seed", 1, "--max-tokens", 12, "--ignore-eos", *mode)
    reading, writing = os.pipe()
    read_early = []

    def write() -> None:
        with open(writing, "wb", buffering=0) as pipe:  # noqa: PTH123
            pipe.write(text[:300].encode())
            deadline = time.monotonic() + 60
            while sum(map(len, steps)) < 200 and time.monotonic() < deadline:
                time.sleep(0.01)
            read_early.append(sum(map(len, steps)))
            pipe.write(text[300:].encode())

    writer = threading.Thread(target=write)
    writer.start()
    slow = cli.json(*command, given=reading)
    writer.join()
    whole = cli.json(*command, given=text)
    assert read_early[0] >= 200
    assert (slow["token_ids"], slow["usage"]) == (whole["token_ids"], whole["usage"])


def test_images_go_before_the_text(cli, seeing, tmp_path):
    files = [tmp_path / "one.png", tmp_path / "two.png"]
    for seed, file in enumerate(files):
        picture(60, 50, seed).save(file)
    path = seeing.folder("gemma4-e")
    messages = [{"role": "user", "content": [*map(part, files), {"type": "text", "text": "Hi"}]}]
    expected = gemlet.load(path, 1).chat(messages, image_tokens=70, max_tokens=4, logprobs=0, seed=0)
    images = ("--image", files[0], "--image", files[1], "--image-tokens", 70)
    report = cli.json("run", "-m", path, "Hi", *images, "--max-tokens", 4, "--logprobs", 0, "--seed", 0)
    assert [entry["logprob"] for entry in report["logprobs"]] == [entry.logprob for entry in expected.logprobs] != []


def test_pan_and_scan_can_be_switched_off(cli, seeing, tmp_path):
    picture(900, 300).save(file := tmp_path / "wide.png")
    command = ("run", "-m", seeing.folder(GEMMA3), "--image", file, "--max-tokens", 1)
    cropped, plain = (cli.json(*command, *flag)["usage"]["prompt_tokens"] for flag in ([], ["--no-pan-and-scan"]))
    assert GEMMA3_TOKENS < plain < 2 * GEMMA3_TOKENS and cropped > plain + 3 * GEMMA3_TOKENS


class TestTheDefaultModel:
    DEFAULT = hub.ALIASES[hub.DEFAULT_MODEL]

    @pytest.fixture
    def files(self, server, talker):
        server.repositories[hub.FALLBACK_MODEL] = {file.name: file.read_bytes() for file in talker.iterdir()}
        return server.repositories[hub.FALLBACK_MODEL]

    @pytest.mark.parametrize("command", [["run", "Hi"], ["chat"]])
    def test_is_replaced_aloud_when_the_hub_refuses_it(self, cli, server, files, command):
        for _ in range(2):
            out, err = cli(*command, given="Hi\n")
            assert out == f"{GREETING}\n" and hub.DEFAULT_MODEL in err and f"Using {hub.FALLBACK_MODEL}" in err
        assert server.fetched() == ["model.safetensors"]

    def test_is_used_when_the_hub_has_it(self, cli, server, files):
        server.repositories[self.DEFAULT] = files
        out, err = cli("run", "Hi")
        assert out == f"{GREETING}\n" and "SmolLM2" not in err + str(server.requests)

    def test_one_that_the_user_chose_is_used_and_nothing_stands_in_for_it(self, cli, talker):
        hub.set_default_model(str(talker))
        assert cli("run", "Hi") == (f"{GREETING}\n", "")
        hub.set_default_model("gemma-3-1b")
        assert hub.ALIASES["gemma-3-1b"] in cli.error("run", "Hi")

    @pytest.mark.parametrize("command", [["run", "Hi", "-m", "gemma-4-e2b"], ["chat", "-m", DEFAULT], ["bench"]])
    def test_is_never_replaced_when_named_or_in_other_commands(self, cli, server, files, command):
        assert self.DEFAULT in cli.error(*command)
        assert "SmolLM2" not in str(server.requests)

    @pytest.mark.parametrize("command", [["serve", "--port", 0], ["pull"]])
    def test_is_refused_with_what_to_type_instead(self, cli, server, files, command):
        assert "`-m smollm2-135m`" in cli.error(*command)
        assert "smollm2-135m" not in cli("run", "Hi").err

    def test_is_not_replaced_when_it_is_damaged(self, cli, server, files):
        server.repositories[self.DEFAULT] = {"g-Q4_0.gguf": b"something else"}
        assert "is not a GGUF file" in cli("run", "Hi", status=1).err
        assert "SmolLM2" not in str(server.requests)


@pytest.mark.parametrize(
    ("options", "given", "cause"),
    [
        ([], b" \n", "Give a prompt"),
        (["x" * 100, "--context", 50], b"", "119 tokens, but the context that was set is 50"),
        ([], b"\x89PNG\r\n\x1a\n\0\0", "binary data"),
        ([], "合同法".encode("gbk"), "not valid UTF-8"),
        ([], "合同".encode()[:-1], "middle of a character"),
        (["Hi", "--image", "absent.png"], b"", "no image file at absent.png"),
        (["Hi", "--image", __file__], b"", "image"),
        (["Hi", "--raw", "--system", "x"], b"", "--raw"),
        (["Hi", "--no-think", "--think-budget", 3], b"", "not both"),
        (["Hi", "--draft", "x", "--no-draft"], b"", "not both"),
        (["Hi", "--temperature", "inf"], b"", "temperature"),
        (["Hi", "--dtype", "float32", "--device", "cpu"], b"", "dtype"),
        (["Hi", "-m", "absent.gguf"], b"", "no such file"),
        (["Hi", "-m", "gemma-4-e2"], b"", "did you mean gemma-4-e2b"),
        (["Hi", "-m", __file__], b"", "GGUF"),
        (["\udcff"], b"", "neither UTF-8"),
    ],
)
def test_a_mistake_gets_one_sentence(cli, talker, options, given, cause):
    assert cause in cli.error("run", "-m", talker, *options, given=given)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rnu", "rnu"),
        ("run --max-tokens 0", "--max-tokens"),
        ("run --nothing", "--nothing"),
        ("cache purge", "clear"),
        ("run why is it", "(is it). Put the prompt in quotes"),
        ("plan a b", "gemlet plan --help"),
        ("-m a run b", "must come first, as in `gemlet run"),
        ("run --context 32k", "'32k' is not a whole number."),
        ("run --temperature warm", "'warm' is not a number."),
    ],
)
def test_a_malformed_command_line_gets_one_sentence(cli, line, cause):
    assert cause in cli.error(*line.split(), status=2)


@pytest.mark.parametrize("words", [[], ["run"], ["eval", "qa"]])
def test_help_is_a_command_too(cli, words):
    assert cli("help", *words).out == cli(*words, "--help").out != ""


def test_a_native_run_in_an_ascii_locale_imports_neither_torch_nor_the_hub(talker):
    command = [sys.executable, "-X", "importtime", "-m", "gemlet", "run", "-m", talker, "--device", "cpu", "你好"]
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | locale)
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.decode().splitlines()}
    assert (done.returncode, done.stdout.decode()) == (0, f"{GREETING}\n")
    assert "numpy" in imported and not imported & {"torch", "transformers", "huggingface_hub", "PIL", "prompt_toolkit"}


@pytest.mark.parametrize(("end", "status"), [(lambda p: p.stdout.close(), 141), (lambda p: p.send_signal(2), 130)])
def test_a_closed_pipe_or_ctrl_c_ends_it_quietly(talker, end, status):
    command = [sys.executable, "-m", "gemlet", "run", "-m", talker, "--threads", "1", "@"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(6) == b" again"
        end(process)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", status)
