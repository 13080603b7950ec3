"""Evidence for the fields that found none alone, by matching a schema's fields with a document's sentences.

A field's question is general, and a clause answers it in its own words, so the two can be too far apart to pass as
evidence. But the fields are rivals: a sentence that is nearest to one field, and nearer to it than to any other, is
about that field.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from gemlet.documents.qa.calibration import cosine_range
from gemlet.documents.qa.evidence import LEAST_SUPPORT, Inquiry
from gemlet.documents.qa.questions import language_of

# Nearness is 0 for a sentence of an unrelated text, and 1 for an answer in other words.
_LEAST_NEARNESS = 0.5
_LEAST_LEAD = 0.3  # over the document's median sentence
_LEAST_TERMS = 3  # a run-in heading, such as "Fees.", is near its field and holds no value
_MOST_SUPPORT = 0.69  # the model's likelihoods did not confirm it


def match(inquiries: Sequence[Inquiry]) -> None:
    """The inquiries are about one document, and share their `signals`."""
    signals = inquiries[0].signals
    ranges = cache(partial(cosine_range, signals))
    for inquiry in inquiries:
        if inquiry.evidence or not signals.embedder:
            continue
        if not (statements := [one for one in inquiry.candidates() if len(one.own_terms) >= _LEAST_TERMS]):
            continue
        texts = [one.text for one in statements]

        def nearness(question: str, texts: list[str] = texts) -> np.ndarray:
            low, high = np.array([ranges(language_of(question), language_of(one)) for one in texts]).T
            return np.asarray((signals.cosines(question, texts) - low) / np.maximum(high - low, 1e-3))

        own = nearness(inquiry.question)
        best = int(own.argmax())
        if own[best] < _LEAST_NEARNESS or (lead := own[best] - np.median(own)) < _LEAST_LEAD:
            continue
        rivals = (nearness(other.question) for other in inquiries if other.question != inquiry.question)
        if all(rival[best] - np.median(rival) <= lead for rival in rivals):
            inquiry.admit(
                statements[best], min(LEAST_SUPPORT + (float(own[best]) - _LEAST_NEARNESS) / 2, _MOST_SUPPORT)
            )
