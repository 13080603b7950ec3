"""Cross-entropy and its gradient, with the logits of only a few rows in memory at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from gemlet.tuning.weights import Table

# The logits held at once: 128 rows of Gemma's vocabulary, enough that reading the head is a small part of the work.
LOGIT_BYTES = 128 << 20
# The head is used this many values at a time, which bounds what is unpacked and every temporary.
_HEAD_VALUES = 1 << 22
# Probabilities below e⁻⁶⁰ count as that. Smaller ones would become denormal, which some CPUs multiply very slowly.
_LEAST_LOG = -60.0


class Targets(NamedTuple):
    ids: Tensor  # [rows, choices]; one choice, unless a teacher gave several
    probabilities: Tensor  # [rows, choices]; each row adds up to 1
    weights: Tensor  # [rows]


@torch.no_grad()
def cross_entropy(hidden: Tensor, head: Table, cap: float, targets: Targets, *, learn: bool) -> tuple[Tensor, Tensor]:
    """The weighted sum of the rows' losses and, if `learn`, its gradient for `hidden`. The head keeps its own."""
    vocabulary, width = head.shape
    block, run = max(1, LOGIT_BYTES // (4 * vocabulary)), max(1, _HEAD_VALUES // width)
    parts = [slice(first, min(first + run, vocabulary)) for first in range(0, vocabulary, run)]
    space = hidden.new_empty(vocabulary * min(block, len(hidden)))
    loss, gradient = hidden.new_zeros(()), torch.zeros_like(hidden)
    for first in range(0, len(hidden), block):
        rows = slice(first, first + block)
        x, (ids, probabilities, weights) = hidden[rows].to(head.dtype), (part[rows] for part in targets)
        logits = space[: vocabulary * len(x)].view(vocabulary, len(x))
        normaliser = hidden.new_full((len(x),), -torch.inf)
        for part in parts:
            logits[part] = head.rows(part) @ x.T
            if cap:
                logits[part].div_(cap).tanh_().mul_(cap)
            # In place: a small result kept for each part would pin that part's freed temporaries in the heap.
            torch.logaddexp(normaliser, logits[part].logsumexp(0), out=normaliser)
        loss += weights @ (normaliser - (logits.gather(0, ids.T) * probabilities.T).sum(0))
        if not learn:
            continue

        # From here `logits` holds each row's gradient for the head's output, before that row's weight.
        target_terms = -probabilities.T * _slope(logits.gather(0, ids.T), cap)
        for part in parts:
            slope = _slope(logits[part], cap)
            logits[part].sub_(normaliser).clamp_(min=_LEAST_LOG).exp_().mul_(slope)
        logits.scatter_add_(0, ids.T, target_terms)
        weighted = hidden[rows] * weights[:, None]
        for part in parts:
            gradient[rows] += logits[part].to(head.dtype).T @ head.rows(part)
        head.add_head_gradient(logits, weighted)
        gradient[rows] *= weights[:, None]
    return loss, gradient


def _slope(capped: Tensor, cap: float) -> Tensor | float:
    return 1 - (capped / cap).square_() if cap else 1.0
