"""Three signs that a text answers a question: the model's likelihoods, shared words, and the embedder's cosine."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from gemlet.api import Embedder, Model
from gemlet.documents.qa.questions import Language, language_of

_NOTHING: dict[Language, str] = {"en": "This is a text.", "zh": "这是一段文字。"}
_TEXT_TOKENS, _SCORED_TOKENS = 192, 64  # a signal is an estimate, and a longer text would only make it slower


class Signals:
    """For one question or calibration, since it remembers the texts that it was given."""

    def __init__(self, model: Model | None, embedder: Embedder | None) -> None:
        self._model, self.embedder = model, embedder
        self._surprise = cache(self._surprise)  # type: ignore[method-assign]
        self._known: dict[tuple[str, str], np.ndarray] = {}  # vectors, by kind and text

    @property
    def model(self) -> Model:
        assert self._model  # only cosines do without
        return self._model

    def explained(self, question: str, text: str) -> float:
        """The share of the model's surprise at `question` that goes once it has read `text`. It can be negative."""
        unread = self._surprise(_NOTHING[language_of(text)], "", question)
        return 1 - self._surprise(text, "", question) / max(unread, 1e-3)

    def explains_answer(self, question: str, text: str, answer: str) -> bool:
        return self._surprise(text, question, answer) < self._surprise(_NOTHING[language_of(text)], question, answer)

    def cosines(self, question: str, texts: Sequence[str]) -> list[float]:
        if not self.embedder:
            return [0.0] * len(texts)
        (asked,) = self._vectors([question], "query")
        return [float(np.sum(asked * vector)) for vector in self._vectors(texts, "document")]

    def _vectors(self, texts: Sequence[str], kind: str) -> list[np.ndarray]:
        assert self.embedder
        if new := [text for text in dict.fromkeys(texts) if (kind, text) not in self._known]:
            self._known.update(zip(((kind, text) for text in new), self.embedder.embed(new, kind), strict=True))
        return [self._known[kind, text] for text in texts]

    def _surprise(self, text: str, question: str, written: str) -> float:
        """At `written` as the answer to `question` about `text`, or with no question as a question about it.

        A chat model gets its template, without which its likelihoods can be far off.
        """
        model = self.model
        if len(ids := model.tokenize(text)) > (most := min(_TEXT_TOKENS, model.context // 4)):
            text = model.detokenize(ids[:most])
        if question:
            question = model.detokenize(model.tokenize(question)[-_SCORED_TOKENS:])
        if model.is_chat:
            task = f"Answer: {question}" if question else "Ask a question that the text answers."
            context = model.prompt_ids([{"role": "system", "content": task}, {"role": "user", "content": text}])
        else:
            context = model.prompt_ids(f"{text}\nQuestion:" + (f" {question}\nAnswer:" if question else ""))
        return model.surprise(context, model.tokenize(written if model.is_chat else f" {written}")[:_SCORED_TOKENS])


def shared(wanted: set[str], terms: set[str]) -> float:
    return len(wanted & terms) / len(wanted) if wanted else 0.0
