"""docs/reference/limits.md has every limit, with the numbers that the code has."""

import importlib.util
import pkgutil
import re
from pathlib import Path

from gemlet.api.options import _RANGES
from gemlet.chat.tools import _NAME
from gemlet.planning.footprint import store_budget
from gemlet.server.protocols.chat import ChatRequest
from gemlet.server.uploads import Uploads
from gemlet.tuning.settings import _RANGES as RECIPE
from tests.manual.pages import ROOT

_UNITS = {"": 1, "MB": 10**6, "MiB": 1 << 20, "GiB": 1 << 30}


def _most(shape, field: str) -> int:
    return next(bound.le for bound in shape.model_fields[field].metadata if hasattr(bound, "le"))


# A row's first cell, as it reads -> the numbers of its second, or the constants in gemlet that hold them.
LIMITS = {
    "Replies computed together": "engine.scheduler:MOST_RUNNING",
    "Tokens of a reply that memory is reserved for": "engine.admission:RESERVED_TOKENS",
    "Prompts in one list": "api.model:MOST_PROMPTS",
    "A saved conversation": "cli.saved_chat:MOST_BYTES",
    "Characters in a tool's query, question or path": "mcp.tools:MOST_CHARACTERS",
    "Passages from one call of search": "mcp.tools:MOST_PASSAGES",
    "Characters from one call of read": "mcp.library:MOST_READ",
    "Warnings in a tool's result": "mcp.tools:MOST_WARNINGS",
    "Stop strings": "api.options:MOST_STOPS",
    "Alternatives to each log-probability": "api.options:MOST_LOGPROBS",
    "temperature": _RANGES["temperature"][1:],
    "repetition_penalty": _RANGES["repetition_penalty"][1:],
    "presence_penalty": _RANGES["presence_penalty"][1:],
    "frequency_penalty": _RANGES["frequency_penalty"][1:],
    "logit_bias, either way": "api.options:MOST_BIAS",
    "top_k with the shortlisted head": "backends.native.shortlist:Shortlist.max_top_k",
    "Builds of a model's shortlist in the background": "shortlist.background:MOST_ATTEMPTS",
    "Seconds for one such build": "shortlist.background:MOST_SECONDS",
    "Penalised tokens with the shortlisted head": "backends.native.shortlist:_MOST_PENALISED",
    "top_k, and rows of a step, that a GPU ranks itself": (
        "backends.cuda.memory:MOST_TOP_K",
        "backends.cuda.memory:MOST_CHOSEN_ROWS",
    ),
    "Tokens drafted in a step": "engine.draft_costs:MOST_DRAFTED",
    "Characters in a schema or a regex": "chat.json_values:MOST_CHARACTERS",
    "Nesting of a schema": "chat.json_values:MOST_DEPTH",
    "Levels of a schema's references, summed over their different targets": "grammar.schemas:MOST_REFERENCE_LEVELS",
    "Possible values of an item under uniqueItems": "grammar.values:MOST_SET_VALUES",
    "Characters in a grammar": "grammar.gbnf:MOST_GRAMMAR_CHARACTERS",
    "References, groups and repetitions in a grammar": "grammar.gbnf:MOST_GRAMMAR_PARTS",
    "Rules and groups of a grammar that recurs or nests deeply": "grammar.gbnf:MOST_GRAMMAR_RULES",
    "Comparisons to tell a schema's oneOf branches apart": "grammar.schemas:_MOST_PROOFS",
    "Tokens of a constrained reply that repeat a cycle, and the cycle's length": (
        "grammar.matcher:LOOP_TOKENS",
        "grammar.matcher:_LONGEST_CYCLE",
    ),
    "Tokens of a constrained reply that repeat one word or spaces": "grammar.matcher:STUTTER_TOKENS",
    "Tools in a request": "chat.tools:MOST_TOOLS",
    "Characters in a tool's name": [int(re.search(r",(\d+)}", _NAME.pattern)[1])],
    "References and depth of a tool's schema in Gemma's prompt": (
        "chat.tools:_MOST_EXPANDED",
        "chat.tools:_MOST_DEPTH",
    ),
    "An image file": "media.image_files:MAX_BYTES",
    "Pixels, in all and along a side": ("media.image_files:MAX_PIXELS", "media.image_files:MAX_SIDE"),
    "Crops of an image on Gemma 3": "media.crops:MAX_CROPS",
    "A document's file": "documents.readers:MOST_BYTES",
    "An Office file's XML, or a stream of an unencrypted PDF, unpacked": "documents.readers:MOST_EXPANDED",
    "An Office, OpenDocument or EPUB file, unpacked": (
        "documents.readers.office.archive:_SMALL",
        "documents.readers.office.archive:_MOST_RATIO",
    ),
    "Cells that a workbook's sheets span": "documents.readers.office.sheets:_MOST_CELLS",
    "Text in a workbook's cells": "documents.readers:MOST_EXPANDED",
    "Bytes of a table's caption and header that a passage repeats": "documents.readers.passages:MOST_LEAD_BYTES",
    "Columns that a merged cell spans": "documents.readers.tables:MOST_SPAN",
    "Characters that merged cells add to a table": "documents.readers.tables:MOST_REPEATED",
    "Depth of elements in HTML": "documents.readers.html.tree:MOST_DEPTH",
    "Compound selectors in a page's style sheets": "documents.readers.html.tree:MOST_SELECTORS",
    "Attachments of an e-mail, and depth of messages inside it": (
        "documents.readers.mail:MOST_ATTACHMENTS",
        "documents.readers.mail:MOST_NESTING",
    ),
    "Bytes in a passage": "documents.readers.passages:PASSAGE_BYTES",
    "Pixels along the longer side of a page that OCR reads": "documents.readers.pdf.pictures:_SCAN_PIXELS",
    "Tokens of documents in a prompt, --budget": (
        "documents.qa.sources:BUDGET",
        "documents.qa.sources:_RESERVE",
    ),
    "Memory of a worker that parses a file": "documents.parse_pool:MOST_MEMORY",
    "Seconds for a worker to parse a file, and more for each MiB of it": (
        "documents.parse_pool:MOST_SECONDS",
        "documents.parse_pool:MOST_SECONDS_A_MIB",
    ),
    "Files being parsed at once": "server.files:MOST_PARSES",
    "Passages from such a search": "documents.qa.sources:MOST_HITS",
    "Tokens in an answer, --max-tokens": "documents.qa.reader:ANSWER_TOKENS",
    "Tokens in an extracted value, --max-tokens": "documents.qa.extraction:VALUE_TOKENS",
    "Tokens of thought before an answer, --think-budget": "documents.qa.prompts:THOUGHT_TOKENS",
    "Earlier turns that a question sees": "documents.qa.answerer:MOST_TURNS",
    "Rows that are quoted for a count or a sum": "documents.qa.aggregates:MOST_CITED",
    "Characters in a sentence that a verbatim value's quote is widened to": "documents.qa.quotes:_LONGEST_SENTENCE",
    "Checks in a checklist": "documents.qa.checklists:MOST_CHECKS",
    "Examples of a check, and characters in each of its texts": (
        "documents.qa.checklists:MOST_EXAMPLES",
        "documents.qa.checklists:MOST_CHARACTERS",
    ),
    "Bytes of a clause that are judged and quoted together": "documents.qa.provisions:_LONGEST",
    "Tokens of documents that ask scans for a list": "documents.qa.listing:MOST_SCANNED",
    "Items that one clause gives a list": "documents.qa.items:MOST_IN_CLAUSE",
    "Documents that are tried for a citation which names none": "documents.qa.verification:_DOCUMENTS",
    "Characters in a workbook's cell, and in its note": (
        "documents.review.sheets:_CELL_CHARACTERS",
        "documents.review.sheets:_NOTE_CHARACTERS",
    ),
    "Characters to quote from": "documents.qa.quotes:MOST_CHARACTERS",
    "A request's body, --max-body": "server.settings:Settings.most_body_bytes",
    "Idle seconds of a model that was loaded on demand, --keep-alive": "server.settings:IDLE_SECONDS",
    "Characters in the name of a request's model": "server.catalog:_LONGEST_NAME",
    "Seconds for which a client may leave a stream unread, once the buffers are full": (
        "server.settings:STALLED_SECONDS"
    ),
    "Nesting of its JSON": "server.settings:MOST_NESTING",
    "Images in a request, --max-images": "server.settings:Settings.most_images",
    "Texts to embed or rerank in one request": "server.settings:MOST_TEXTS",
    "Tokens that an embedder reads at once": "formats.embedder:MOST_TOKENS",
    "Passages that a hit brings along": "documents.retrieval.references:MOST_BROUGHT",
    "Documents whose clause comes first, if a query with other words names none": (
        "documents.retrieval.references:_MOST_DOCUMENTS"
    ),
    "Seconds to wait for another process that writes the index": "documents.retrieval.database:PATIENCE_SECONDS",
    "Replies to one request": "server.settings:MOST_CHOICES",
    "Alternatives to each log-probability over HTTP": [_most(ChatRequest, "top_logprobs")],
    "Replies running or waiting, --max-requests": "server.settings:Settings.most_requests",
    "Pixels across the picture of a PDF's page, and down it": (
        "server.documents:MOST_WIDTH",
        "documents.readers.pdf.drawing:_MOST_HEIGHT",
    ),
    "Values in a sheet from the server": "server.reviews:MOST_SHEET_VALUES",
    "Characters in a file's name": "server.files:_LONGEST_NAME",
    "Text, documents and idle seconds of each key's uploads": Uploads.__init__.__defaults__,
    "Seconds for replies to finish after SIGTERM": "server.listener:GRACE_SECONDS",
    "Tries of a request whose replica dies before it answers": "cluster.front:_ATTEMPTS",
    "Tries of a file whose worker dies": "cluster.workers:_ATTEMPTS",
    "Blocks of a prompt that routing compares, and characters in each": (
        "cluster.router:_COMPARED",
        "cluster.router:BLOCK",
    ),
    "Blocks remembered for each replica": "cluster.router:_REMEMBERED",
    "A file of examples or questions": "datasets.records:MOST_BYTES",
    "Tokens in an example, --max-length": "tuning.training_set:DEFAULT_LENGTH",
    "A message's weight": "datasets.conversations:_MOST_WEIGHT",
    "Conversations or pieces of text held out from a file": "tuning.training_set:MOST_HELD_OUT",
    "--rank": "tuning.settings:MOST_RANK",
    "--epochs": RECIPE["epochs"],
    "--batch-size": RECIPE["batch_size"],
    "--accumulate": RECIPE["accumulate"],
    "--pack": RECIPE["pack"],
    "--holdout": RECIPE["holdout"],
    "--digit-weight": RECIPE["digit_weight"],
    "--alpha": RECIPE["alpha"],
    "--learning-rate": RECIPE["learning_rate"],
    "--warmup": RECIPE["warmup"],
    "--clip": RECIPE["clip"],
    "--weight-decay": RECIPE["weight_decay"],
    "--seed of a training run": RECIPE["seed"],
    "Bytes in a new term": "tokenizer.vocabulary:_TERM_BYTES",
    "A teacher's tokens for each position": "tuning.soft_targets:CHOICES",
    "Rows by which a teacher's vocabulary may differ in size": "tuning.teacher:_MOST_PADDING",
    "Text for the check of a conversion": ("conversion.agreement:MOST_TOKENS", "conversion.agreement:_MOST_BYTES"),
    "Prompts in memory for each model, GEMLET_CACHE_MEMORY": [store_budget(1 << 50)],
    "Snapshots in memory": "engine.cache.prefix_store:_MOST_SNAPSHOTS",
    "Prompts on disk for all models, GEMLET_CACHE_DISK": "api.loader:DISK_BUDGET",
    "Fewest tokens in a prompt on disk": "engine.snapshot_policy:LEAST_ON_DISK",
    "Least free space to leave on the disk": "engine.cache.disk:_LEFT_FREE",
    "Seconds to wait for another process that stores a prompt": "engine.cache.disk_format:_LOCK_SECONDS",
    "Fewest tokens that must fit in memory beside the weights": "planning.fit:MINIMAL_CONTEXT",
    "Fewest tokens that must fit on GPUs, and the torch back end's working memory on each": (
        "backends.base:LEAST_CONTEXT",
        "backends.torch.placement:WORKING_BYTES",
    ),
    "Layers, and the size of an attention head": ("formats.spec_rules:MAX_LAYERS", "formats.spec_rules:MAX_HEAD_DIM"),
    "AltUp streams": "formats.spec_rules:MAX_STREAMS",
    "An image encoder's patch side and pooling": ("formats.vision:_MAX_PATCH", "formats.vision:_MAX_POOL"),
    "Any other size in a model's settings": "formats.fields:MAX_SIZE",
    "A JSON file of a model, or a safetensors header": "formats.files:MAX_JSON_BYTES",
    "A GGUF header": "formats.gguf.container:_MAX_HEADER_BYTES",
    "Its tensors or keys, and the items of an array": (
        "formats.gguf.container:_MAX_ENTRIES",
        "formats.gguf.container:_MAX_ITEMS",
    ),
    "A download that is checked only after it arrives": "hub.download:_CHECK_FIRST_BYTES",
    "Seconds for the hub to connect and to list a repository": (
        "hub.remote:_CONNECT_SECONDS",
        "hub.remote:_LISTING_SECONDS",
    ),
    "Seconds of silence in a download, HF_HUB_DOWNLOAD_TIMEOUT": "hub.remote:_READ_SECONDS",
    "Tokens that gemlet plan takes": "planning.footprint:MOST_TOKENS",
    "Threads": "api.options:MOST_THREADS",
    "Seconds that a fork waits for other threads' work": "fork_guard:PATIENCE_SECONDS",
}

# Named like limits, but they only divide work or tune it: nothing that a user gives can pass them.
INTERNAL = {
    "backends.cuda.program:_MOST_SHAPES",
    "backends.cuda.self_check:_MOST_ERROR",
    "backends.torch.attention:MAX_SCORES",
    "backends.torch.paged_attention:MAX_GATHERED",
    "cli.stdin:_MOST_GATHERED",
    "conversion.streamer:_MOST_THREADS",
    "documents.qa.citing:_MOST_PARTS",
    "documents.qa.judge:_MOST_ODDS",
    "engine.branches:_MOST_TOGETHER",
    "engine.branches:_MOST_WANTED",
    "documents.qa.matching:_MOST_SUPPORT",
    "engine.cache.disk_format:_MOST_HEADER_BYTES",
    "engine.drafts:_MOST_MATCHES",
    "engine.reply:_MOST_FORCED",
    "engine.snapshot_policy:MOST_INTERVALS",
    "engine.snapshot_policy:_MOST_BOUNDARIES",
    "shortlist.check:MOST_LOST",
}


def _listed(sources) -> list:
    return [sources] if isinstance(sources, str) else list(sources)


def _value(name: str) -> float:
    """A plain number is read from the source, which spares importing Ray."""
    module, _, constant = name.partition(":")
    source = Path(importlib.util.find_spec(f"gemlet.{module}").origin).read_text(encoding="utf-8")
    plain = re.search(rf"^{constant} = ([\d_]+)(?:  #|$)", source, re.MULTILINE)
    return int(plain[1]) if plain else pkgutil.resolve_name(f"gemlet.{name}")


def test_the_numbers_are_those_of_the_code():
    page = re.sub(r"\]\(.*?\)|[`\[]", "", (ROOT / "docs/reference/limits.md").read_text(encoding="utf-8"))
    stated = {}
    for label, value in re.findall(r"^\| (.+?) \| (.+?) \|", page, re.MULTILINE):
        if numbers := re.findall(r"(-?\d+(?:,\d{3})*(?:\.\d+)?)(?: (MB|MiB|GiB))?", value):
            assert label not in stated
            stated[label] = [float(number.replace(",", "")) * _UNITS[unit] for number, unit in numbers]
    assert stated == {
        label: [_value(one) if isinstance(one, str) else one for one in _listed(sources)]
        for label, sources in LIMITS.items()
    }


def test_every_constant_named_as_a_limit_is_on_the_page():
    package, found = ROOT / "src" / "gemlet", set()
    for file in package.rglob("*.py"):
        module = ".".join(file.relative_to(package).with_suffix("").parts).removesuffix(".__init__")
        names = re.findall(r"^(_?(?:MOST|MAX)_\w+)(?:: \w+)? = ", file.read_text(encoding="utf-8"), re.MULTILINE)
        found |= {f"{module}:{name}" for name in names}
    missing = found - INTERNAL - {one for sources in LIMITS.values() for one in _listed(sources)}
    assert not missing, "Give each a row in docs/reference/limits.md and in LIMITS, or add it to INTERNAL."
    assert found >= INTERNAL
