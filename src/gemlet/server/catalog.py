"""From the name in a request to a model. A name is only ever looked up: it is never a path, and fetches nothing."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gemlet import hub
from gemlet.server.errors import ApiError
from gemlet.server.model_source import Source

LATEST = ":latest"  # the tag that Ollama's clients add to a name that has none
_LONGEST_NAME = 512  # no model has a longer one, and an error may repeat the name


class Offer(NamedTuple):
    """A name that clients can ask for."""

    name: str
    source: Source
    variant: int = 0  # 0 for the model itself, and from 1 for its adapters


def offers_of(source: Source, adapter_names: Iterable[str] = ()) -> list[Offer]:
    return [Offer(name, source, variant) for variant, name in enumerate([source.name, *adapter_names])]


class Catalog:
    def __init__(self, named: Sequence[Offer], on_demand: float | None = None) -> None:
        """The first of `named` is the default. Other models on disk stay `on_demand` seconds; None leaves them out."""
        self.named, self._on_demand = named, on_demand
        self.default = named[0]
        self._default_embedder = next((offer for offer in named if offer.source.is_embedder), None)

    def offers(self) -> list[Offer]:
        """Those that the operator named, and then the others on disk."""
        offers = {offer.name: offer for offer in self.named}
        if self._on_demand is not None:
            for local in hub.local_models():
                offers.setdefault((offer := self._offer_of(local)).name, offer)
        return list(offers.values())

    def find(self, name: str | None) -> Offer:
        """A name that gemlet does not know gets the default, since many clients insist on names of their own."""
        return self.known(name) or self.default

    def generator(self, name: str | None) -> Offer:
        if (offer := self.find(name)).source.is_embedder:
            raise ApiError(400, f"{offer.name} is an embedding model, and writes no text.", "wrong_model", "model")
        return offer

    def embedder(self, name: str | None) -> Offer:
        """No embedder stands in unless the operator chose it, since clients keep vectors and compare them later."""
        if not (offer := self.known(name) or self._default_embedder):
            advice = "name one that /v1/models lists, or start it with --embedder MODEL"
            raise _not_found(f"This server has no embedding model of that name; {advice}.")
        if not offer.source.is_embedder:
            raise ApiError(400, f"{offer.name} is not an embedding model.", "wrong_model", "model")
        return offer

    def known(self, name: str | None) -> Offer | None:
        """None for a name that means nothing here. One that means a model which the server cannot give is a 404."""
        if not name or len(name) > _LONGEST_NAME:
            return None
        for offer in self.named:
            if name in (offer.name, offer.name + LATEST):
                return offer
        if not (known := hub.find_model(name)):
            return None
        if known.local and known.local.role is None:
            raise _not_found(f"gemlet cannot run {known.name}; `gemlet list --all` on the server says why.")
        if known.local and (named := self._named_at(known.local)):
            return named
        if self._on_demand is None:
            advice = f"to offer it, run `gemlet pull {known.name}` and start the server with `-m {known.name}`"
            raise _not_found(f"This server does not offer {known.name}; {advice}.")
        if not known.local:
            raise _not_found(f"{known.name} is not on the server's disk; run `gemlet pull {known.name}` there.")
        return self._offer_of(known.local)

    def _named_at(self, local: hub.LocalModel) -> Offer | None:
        """Ollama's Modelfiles can make several models of one file. They keep their names, and share its memory."""
        path = local.path.resolve()
        offer = next((offer for offer in self.named if offer.source.path.resolve() == path), None)
        if offer and local.owner == "ollama":
            return Offer(local.name, offer.source)
        return offer

    def _offer_of(self, local: hub.LocalModel) -> Offer:
        assert self._on_demand is not None
        if offer := self._named_at(local):
            return offer
        return Offer(local.name, self.default.source.beside(local.name, local, self._on_demand, download=False))


def _not_found(message: str) -> ApiError:
    return ApiError(404, message, "model_not_found", "model")
