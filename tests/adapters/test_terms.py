"""New terms are one token each, in gemlet and in the tokenizer that is saved for others."""

import random
from dataclasses import replace

import pytest
import tokenizers

from gemlet.adapters import adapter_fingerprint, read_adapter, write_adapter
from gemlet.chat import ReplyParser
from gemlet.errors import GemletError
from gemlet.formats import open_checkpoint
from gemlet.formats.gguf.container import read_gguf
from gemlet.grammar.matcher import Grammars, Matcher
from gemlet.model.adapter import Adapter
from gemlet.tokenizer import Tokenizer, load_tokenizer
from gemlet.tokenizer.hf import folder_vocabulary
from gemlet.tokenizer.loader import read_vocabulary
from gemlet.tokenizer.terms import place_terms
from gemlet.tokenizer.vocabulary import Merges
from tests.formats.helpers import refused
from tests.tokenizer.vocabularies import show

TERMS = ["违约金", "违约金条款", "条款解释权", "empagliflozin", "heart attack", "attack rate ratio", "𠮷野家", 'a"\\b']

pytestmark = pytest.mark.filterwarnings("ignore:Where the next term overlaps", "ignore:Terms also match")


def with_terms(checkpoint, terms):
    return Adapter({}, terms=place_terms(checkpoint, terms))


def mixtures(parts, count=300):
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randint(1, 12))) for _ in range(count)]


@pytest.fixture(scope="module")
def real(gemma_270m):
    checkpoint = open_checkpoint(gemma_270m)
    adapter = with_terms(checkpoint, TERMS)
    return checkpoint, adapter, load_tokenizer(checkpoint, adapter)


@pytest.mark.parametrize("generation", [3, 4])
def test_matching_rule(real, gemma4_vocab, generation):
    checkpoint, adapter, tokenizer = real
    if generation == 4:
        checkpoint = replace(checkpoint, metadata=read_gguf(gemma4_vocab).metadata)
        adapter = with_terms(checkpoint, TERMS)
        tokenizer = load_tokenizer(checkpoint, adapter)
    plain, ids = load_tokenizer(checkpoint), {term: token for token, term in adapter.terms.items()}
    assert list(ids) == TERMS and all(plain.name(token).startswith("<unused") for token in ids.values())
    for parts in (
        ["乙方应支付", "违约金", "。", "违约金条款", "解释权"],
        ["empagliflozin", " or ", "empagliflozin", "s, not Empagliflozin"],
        ["A  ", "heart attack", " rate ratio\n\nor heart  attack"],
        ["𠮷野家", "𠮷野", 'a"\\b', "<unused6241>"],
    ):
        expected = [token for part in parts for token in ([ids[part]] if part in ids else plain.encode(part))]
        assert tokenizer.encode("".join(parts)) == expected
        assert tokenizer.decode(expected) == "".join(parts)


def test_terms_are_streamed_and_grammars_allow_them(real):
    checkpoint, adapter, tokenizer = real
    parser = ReplyParser(tokenizer, [])
    assert [parser.feed(token).text for token in adapter.terms] == TERMS
    grammars = Grammars(tokenizer, checkpoint.spec.vocab_size)
    [mask] = Matcher(grammars, grammars.compile("start: /[a-z ]+/", "test")).masks([])
    allowed = [term for token, term in adapter.terms.items() if mask[token]]
    assert allowed == ["empagliflozin", "heart attack", "attack rate ratio"]


def test_transformers_gets_the_same_ids_from_the_adapters_folder(real, tmp_path):
    from transformers import AutoTokenizer

    checkpoint, adapter, tokenizer = real
    write_adapter(adapter, tmp_path, checkpoint, "some/base")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for text in mixtures([*TERMS, " ", "  ", "\n", "heart", " rate ratio", "违约", "解释权", "s", "<table>", "the"]):
        assert tokenizer.encode(text) == theirs.encode(text, add_special_tokens=False), text
        assert theirs.decode(tokenizer.encode(text)) == text


# "bd" is half of the token "abd" without a merge that says so, which leaves the work to the `tokenizers` library.
@pytest.mark.parametrize("terms", [["a cd", "a c", "中文"], ["a cd", "a c", "bd"]])
@pytest.mark.parametrize("usual", [True, False])
def test_every_form_of_tokenizer_and_its_export(base, tmp_path, terms, usual):
    if not usual:
        pipeline = tokenizers.Tokenizer.from_file(str(base.path / "tokenizer.json"))
        pipeline.normalizer = tokenizers.normalizers.Sequence([pipeline.normalizer])
        pipeline.save(str(base.path / "tokenizer.json"))
    adapter, folder = with_terms(base, terms), tmp_path / "adapter"
    assert list(adapter.terms) == [315, 314, 313]
    write_adapter(adapter, folder, base, "some/base")
    assert adapter_fingerprint(read_adapter(folder, base)) == adapter_fingerprint(adapter)

    tokenizer, exported = load_tokenizer(base, adapter), folder_vocabulary(folder, gemma=True)
    assert isinstance(exported.rules, Merges) == usual
    assert [tokenizer.encode(term) for term in terms] == [[315], [314], [313]]
    assert tokenizer.control_id("<unused3>") is None and show(tokenizer, [312]) == "⟦<unused0>⟧"
    again, theirs = Tokenizer(exported), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in mixtures([*terms, *"abcd  中"]):
        ids = tokenizer.encode(text)
        assert ids == again.encode(text) == theirs.encode(text, add_special_tokens=False).ids, text
        assert tokenizer.decode(ids) == text


def test_terms_that_are_tokens_or_parts_of_tokens_are_pointed_out(base):
    with pytest.warns(UserWarning) as caught:
        assert place_terms(base, ["ab", " xy\r\n", "cd", "bd"]) == {315: "xy", 314: "bd"}
    left_out, inside = (str(warning.message) for warning in caught)
    assert left_out.endswith("left out: 'ab', 'cd'.") and inside.endswith("split tokens: 'bd'.")


def test_terms_that_llama_cpp_would_split_otherwise_are_pointed_out(real):
    terms = ["违约金条款", "条款解释权", "条款书", "heart attack", "attack rate ratio", "omarigliptin", "权条"]
    with pytest.warns(UserWarning, match="prefers that one: '违约金条款', 'heart attack', '权条'.$"):
        assert list(place_terms(real[0], terms).values()) == terms


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        (["xy", " "], "is empty"),
        (["xy", "xy "], "'xy' is given 2 times"),
        (["x<start_of_turn>y"], "spells a control token"),
        (["<|new|>"], "spells a control token"),
        (["<0x41>"], "spells a control token"),
        (["x\ny"], "U\\+000A"),
        (["x▁y"], "U\\+2581"),
        (["x\udc80"], "not valid Unicode"),
        (["约" * 86], "longer than 255 bytes"),
        ([f"x{n}" for n in range(5)], "reserves only 4 unused tokens, but the terms need 5"),
    ],
)
def test_bad_terms(base, terms, words):
    with refused(words, GemletError):
        place_terms(base, terms)


def test_models_without_room(tiny, smollm):
    with refused("reserves no unused tokens", GemletError):
        place_terms(open_checkpoint(smollm), ["empagliflozin"])
    with refused("has no tokenizer"):
        place_terms(open_checkpoint(tiny.folder("gemma1")), ["empagliflozin"])


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({2: "xy"}, "id 2, which is not free"),
        ({316: "xy"}, "id 316, which is not free"),
        ({312: "ab"}, "is a token already"),
        ({312: "xy", 313: "xy"}, "is a token already"),
        ({312: "<bos>"}, "spells a control token"),
        ({312: " xy"}, "white space"),
    ],
)
def test_an_adapters_terms_must_fit_the_vocabulary(base, terms, words):
    with refused(words):
        read_vocabulary(base, Adapter({}, terms=terms))


def test_the_adapters_template_comes_first(base):
    assert load_tokenizer(base, Adapter({}, template="{{ x }}")).template == "{{ x }}"
    assert load_tokenizer(base, Adapter({})).template == load_tokenizer(base).template is not None
