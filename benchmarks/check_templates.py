"""Compare gemlet's chat prompts with those of transformers' `apply_chat_template`, id for id.

    python benchmarks/check_templates.py --gemma-3 MODEL.gguf --gemma-4 VOCABULARY.gguf TEMPLATE.jinja...

Templates that write `<|turn>` get the Gemma 4 vocabulary and the others Gemma 3's. The reference tokenizer is built
by transformers from the same tokens; for Gemma 3 it derives the merges from the scores. FunctionGemma's
vocabulary is made from Gemma 3's, by naming seven of its unused tokens.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AddedToken, GemmaTokenizer
from transformers.tokenization_utils_base import generate_merges

from gemlet.chat import ChatFormat, image_parts
from gemlet.chat.tools import find_markers, read_tools
from gemlet.formats.gguf.container import read_gguf
from gemlet.model.family import FAMILIES
from gemlet.tokenizer import Tokenizer
from gemlet.tokenizer.gguf import gguf_vocabulary


def say(role: str, parts: str | list[str | None], **fields: Any) -> dict[str, Any]:
    """In a list of parts, None is an image."""
    if isinstance(parts, str):
        return {"role": role, "content": parts, **fields}
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content, **fields}


CONVERSATIONS = {
    "one message": [say("user", "Why is the sky blue?")],
    "blank edges": [say("user", "\n  你好，world \t\n\n")],
    "markup": [say("user", "if (a < b) {\n\t\treturn <b>x</b>;\n\n\n        }")],
    "system": [say("system", "Be brief. "), say("user", "Hi")],
    "history": [say("user", "2+2?"), say("assistant", " 4\n"), say("user", "And 3+3?")],
    "system and history": [say("system", "Sei kurz."), say("user", "a"), say("assistant", "b"), say("user", "c")],
    "ends with a reply": [say("user", "a"), say("assistant", "b")],
    "opens with a reply": [say("assistant", "Welcome."), say("user", "Hi")],
    "old reasoning": [say("user", "a"), say("assistant", "b", reasoning_content="r"), say("user", "c")],
    "last reasoning": [say("user", "a"), say("assistant", "b", reasoning="x < y")],
    "parts": [say("user", ["One. ", " Two."]), say("assistant", ["Three."]), say("user", ["Four."])],
    "system part": [say("system", ["Be brief."]), say("user", ["Hi"])],
    "images": [say("user", [None, "Compare\n", None, " them"])],
}

FUNCTION_TOKENS = dict(
    enumerate(
        [f"<{edge}_function_{part}>" for part in ("declaration", "call", "response") for edge in ("start", "end")]
        + ["<escape>"],
        46,
    )
)
PLACE = {"type": "object", "description": "Where", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PARAMETERS = {
    "place": PLACE,
    "unit": {"type": "string", "enum": ["C", "F"], "description": "If t < 0"},
    "days": {"type": "array", "items": {"type": "integer"}},
    "stops": {"type": "array", "items": PLACE},
}
TOOLS = [
    {"type": "function", "function": {"name": "now", "description": "The time."}},
    {
        "type": "function",
        "function": {
            "name": "get-weather",
            "description": "天气",
            "parameters": {"type": "object", "properties": PARAMETERS, "required": ["place"]},
        },
    },
]
ARGUMENTS = {"now": {}, "get-weather": {"unit": "C", "place": {"city": 'a}, "b'}, "days": [1, 2]}}
CALLS = [{"id": x, "type": "function", "function": {"name": x, "arguments": y}} for x, y in ARGUMENTS.items()]
RESULTS = [say("tool", '{"t": "< 3"}', tool_call_id=name, name=name) for name in ARGUMENTS]
ASKED = [say("user", "Rain?"), say("assistant", "", tool_calls=CALLS, reasoning="Look."), *RESULTS]
WITH_TOOLS = {
    "tools": [say("user", "Rain?")],
    "system and tools": [say("system", "Be brief."), say("user", "Rain?")],
    "results": ASKED,
    "a second round": [*ASKED, say("assistant", "", tool_calls=CALLS[:1]), RESULTS[0]],
    "after an answer": [*ASKED, say("assistant", "No."), say("user", "Sure?")],
}


def reference_tokenizer(path: Path, renamed: dict[int, str]) -> GemmaTokenizer:
    metadata = read_gguf(path).metadata
    names = [renamed.get(n, name.replace(" ", "▁")) for n, name in enumerate(metadata["tokenizer.ggml.tokens"])]
    vocab, kinds = {name: token for token, name in enumerate(names)}, metadata["tokenizer.ggml.token_type"]
    if "tokenizer.ggml.merges" in metadata:
        merges = [tuple(pair.split(" ")) for pair in metadata["tokenizer.ggml.merges"]]
    else:
        # The GGUF converter replaces the score of user-defined tokens, 0 in the original, by -1000.
        scores = np.where(kinds == 4, 0, metadata["tokenizer.ggml.scores"]).tolist()
        merges = generate_merges(vocab, dict(zip(names, scores, strict=True)))
    reference = GemmaTokenizer(vocab=vocab, merges=merges)
    reference.add_tokens(
        [AddedToken(names[token], normalized=False) for token in np.flatnonzero(np.isin(kinds, (3, 4)))]
    )
    reference.add_tokens([AddedToken(name, normalized=False) for name in ("<image_soft_token>", *renamed.values())])
    return reference


def compare(chat: ChatFormat, tokenizer: Tokenizer, reference: GemmaTokenizer, name: str, thinking: bool) -> str:
    """Where the reference refuses a conversation or prints its parts as a Python list, gemlet must keep the text."""
    template = tokenizer.template or ""
    messages, tools = (WITH_TOOLS[name], TOOLS) if name in WITH_TOOLS else (CONVERSATIONS[name], None)
    marker = next((name for name in ("<|image|>", "<image_soft_token>") if name in template), "<start_of_image>")
    images = [[reference.convert_tokens_to_ids(marker)]] * len(image_parts(messages))
    ours = chat.render(messages, thinking=thinking, images=images, tools=read_tools(tools))
    options = {"chat_template": template, "add_generation_prompt": True, "enable_thinking": thinking}
    try:
        theirs = reference.apply_chat_template(messages, tools=tools, return_dict=False, **options)
    except TemplateError:
        theirs = None
    if theirs is not None and "'type'" not in reference.decode(theirs):
        return "equal" if ours == theirs else f"{reference.decode(ours)!r} against {reference.decode(theirs)!r}"
    contents = [message["content"] for message in messages]
    texts = [text for c in contents for text in ([c] if isinstance(c, str) else [part.get("text", "") for part in c])]
    return "adapted" if all(text.strip() in tokenizer.decode(ours) for text in texts) else "text was lost"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gemma-3", type=Path, required=True)
    parser.add_argument("--gemma-4", type=Path, required=True)
    parser.add_argument("templates", type=Path, nargs="+")
    arguments = parser.parse_args()

    failed = False
    for family, model in (("gemma3", arguments.gemma_3), ("gemma4", arguments.gemma_4)):
        vocabulary = gguf_vocabulary(model, read_gguf(model).metadata, gemma=True)
        renamed = FUNCTION_TOKENS if family == "gemma3" else {}
        vocabulary.controls |= {name: token for token, name in renamed.items()}
        reference = reference_tokenizer(model, renamed)
        for path in arguments.templates:
            template = path.read_text(encoding="utf-8")
            if ("<|turn>" in template) != (family == "gemma4"):
                continue
            tokenizer = Tokenizer(replace(vocabulary, template=template))
            chat = ChatFormat(tokenizer, FAMILIES[family])
            verdicts = {
                (name, thinking): compare(chat, tokenizer, reference, name, thinking)
                for name in CONVERSATIONS | (WITH_TOOLS if find_markers(tokenizer) else {})
                for thinking in ((False, True) if chat.can_think else (False,))
            }
            equal, adapted = (list(verdicts.values()).count(verdict) for verdict in ("equal", "adapted"))
            print(f"{path.name}: {equal} equal, {adapted} adapted, {len(verdicts) - equal - adapted} different")
            for (name, thinking), verdict in verdicts.items():
                if verdict not in ("equal", "adapted"):
                    failed = True
                    print(f"  {name}{', thinking' * thinking}: {verdict}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
