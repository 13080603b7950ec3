"""The arithmetic for the cuda back end, whose weights and pages are on the cards."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gemlet.backends.base import GLOBAL, LOCAL, PAGE_TOKENS, Backend, PageRoom, StoredKv, kind_of, token_bytes
from gemlet.backends.cuda import memory
from gemlet.backends.devices import TooLargeError, choose_device, runs_kernels
from gemlet.engine.cache.pages import held_pages
from gemlet.engine.snapshot_policy import REWIND
from gemlet.errors import GemletError
from gemlet.model.spec import ModelSpec, layer_of
from gemlet.planning.fit import MINIMAL_CONTEXT, Fit
from gemlet.planning.footprint import MOST_TOKENS, Footprint, Parts
from gemlet.planning.released import released_tower
from gemlet.planning.weights import Sizes, tower_bytes

_BY_SIZE = "give the size of a card to plan for, such as --memory 24GB"


@dataclass(frozen=True)
class PlannedCard:
    name: str
    memory: int  # before the CUDA context is taken from it
    weights: int
    layers: int
    page_costs: Sequence[int]  # by kind


@dataclass(frozen=True)
class CardFootprint(Footprint):
    """The prefix store adds nothing to the peak, since on a card it gives way to running replies."""

    cards: Sequence[PlannedCard] = ()
    loads: bool = True  # whether loading would find a place for every layer

    @cached_property
    def card_parts(self) -> list[Parts]:
        """Without pages. The first card also has what is not the decoder's: adapters and the image encoder."""
        working = memory.working_bytes(self.spec)
        first, *others = (Parts(card.weights, 0, 0, 0, working, memory.CONTEXT_BYTES) for card in self.cards)
        growth = max(0, self.image_workspace - memory.workspace_bytes(self.spec))
        weights = self.weights - sum(other.weights for other in others)
        return [first._replace(weights=weights, workspace=working + growth), *others]

    @cached_property
    def store_budget(self) -> int:
        rooms = [
            PageRoom(card.name, card.memory - sum(parts), card.page_costs)
            for card, parts in zip(self.cards, self.card_parts, strict=True)
        ]
        if not self.image_workspace:
            rooms = _less_image_encoder(rooms, self.spec)
        return _page_budget(rooms, [PAGE_TOKENS * size for size in self.bytes_per_token]) // 2

    def parts_by_card(self, context: int) -> list[Parts]:
        pages = [self.streams * count for count in held_pages(self.spec.window, context, REWIND, self.step_rows)]
        return [
            parts._replace(
                global_pages=pages[GLOBAL] * card.page_costs[GLOBAL], local_pages=pages[LOCAL] * card.page_costs[LOCAL]
            )
            for card, parts in zip(self.cards, self.card_parts, strict=True)
        ]

    def parts(self, context: int) -> Parts:
        return Parts(*map(sum, zip(*self.parts_by_card(context), strict=True)))

    def fits(self, context: int) -> bool:
        pairs = zip(self.cards, self.parts_by_card(context), strict=True)
        return self.loads and all(sum(parts) <= card.memory for card, parts in pairs)


def plan_on_cards(
    spec: ModelSpec, sizes: Sizes, others: int, card_bytes: int | None, kv_type: StoredKv, streams: int
) -> CardFootprint:
    """For one card of `card_bytes`, or else for those that are present. `others` are bytes beside the decoder's."""
    costs, working = memory.part_costs(spec, sizes, kv_type), memory.working_bytes(spec)
    if card_bytes is None:
        places, capacities, loads = _ask_cards(costs, working)
    else:
        places, capacities = ["cuda:0"] * len(costs), {"cuda:0": card_bytes}
        loads = sum(costs) + working + memory.CONTEXT_BYTES <= card_bytes
    weights, shares = dict.fromkeys(places, 0), {name: [0, 0] for name in places}
    for name, size in sizes.items():
        weights[places[0 if (layer := layer_of(name)) is None else 1 + layer]] += size
    for index in spec.kv_owners:
        owner = spec.layers[index]
        shares[places[1 + index]][kind_of(owner)] += PAGE_TOKENS * token_bytes(owner.kv_heads, owner.head_dim, kv_type)
    whole = [sum(column) for column in zip(*shares.values(), strict=True)]
    cards = [
        PlannedCard(name, capacities[name], weights[name], places[1:].count(name), memory.page_costs(share, whole))
        for name, share in shares.items()
    ]
    return CardFootprint(
        spec,
        sum(weights.values()) + others,
        sum(card.memory for card in cards),
        kv_type,
        streams,
        step_rows=memory.step_rows(spec),
        cards=cards,
        loads=loads,
    )


def _ask_cards(costs: Sequence[int], working: int) -> tuple[list[str], dict[str, int], bool]:
    """Where loading would put each part, the memory of those cards, and whether loading would succeed."""
    try:
        choose_device("cuda")
    except GemletError as error:
        raise GemletError(f"{str(error).removesuffix('.')}; without it, {_BY_SIZE}.") from None
    if not runs_kernels("cuda"):
        raise GemletError(f"The plan is for the cuda back end, which cannot run here; {_BY_SIZE}.")

    import torch

    from gemlet.backends.torch import placement

    try:
        devices, loads = placement.place_parts(costs, working, "cuda", "in its own types"), True
    except TooLargeError:
        devices, loads = [torch.device("cuda", 0)] * len(costs), False
    # Asking has already taken the context from what is free.
    capacities = {str(each): placement.free_bytes(each) + memory.CONTEXT_BYTES for each in dict.fromkeys(devices)}
    return list(map(str, devices)), capacities, loads


def fit_on_cards(backend: Backend, draft: Backend | None, context: int | None) -> Fit:
    """Call once all weights are loaded and before any page exists. A draft model has pages of its own."""
    spec = backend.spec
    drafting = {room.card: room for room in draft.page_rooms()} if draft else {}
    found = backend.page_rooms()

    def rooms_at(length: int) -> list[PageRoom]:
        rooms = []
        for room in found:
            taken = memory.later_bytes()
            if draft and room.card in drafting:
                pages = held_pages(draft.spec.window, min(length, draft.spec.context), REWIND, draft.step_rows)
                taken += memory.later_bytes() + drafting[room.card].cost(pages)
            rooms.append(room._replace(free=room.free - taken))
        return rooms

    def overflows(length: int) -> bool:
        pages = held_pages(spec.window, length, REWIND, backend.step_rows)
        return any(room.cost(pages) > room.free for room in rooms_at(length))

    longest = bisect_right(range(1, MOST_TOKENS + 1), False, key=overflows)
    if longest < (least := min(MINIMAL_CONTEXT, spec.context)):
        raise GemletError(
            f"The weights leave no room on the GPU for a context of {least}; use a smaller model or quantisation."
        )
    rooms = _less_image_encoder(rooms_at(min(longest, context or spec.context)), spec)
    budget = _page_budget(rooms, backend.page_bytes)
    # The store gives way early, since what it frees is of use to the other kind of page only in whole pools.
    return Fit(budget // 2, longest, budget, [room._replace(free=room.free * 7 // 8) for room in rooms])


def _less_image_encoder(rooms: Sequence[PageRoom], spec: ModelSpec) -> list[PageRoom]:
    """Sets room aside on the first card for the encoder, which loads at the first image. A long text may use it."""
    first, *others = rooms
    if (found := released_tower(spec)) and (size := sum(tower_bytes(*found))) <= first.free:
        first = first._replace(free=first.free - size)
    return [first, *others]


def _page_budget(rooms: Sequence[PageRoom], page_bytes: Sequence[int]) -> int:
    """The bytes of pages that every card has room for, whichever kind they are of."""
    return min(
        max(0, room.free) // cost * size
        for room in rooms
        for cost, size in zip(room.page_costs, page_bytes, strict=True)
        if cost
    )
