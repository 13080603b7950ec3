"""Private: what a model costs in memory, worked out before anything is loaded."""

from gemlet.planning.cards import fit_on_cards
from gemlet.planning.fit import Fit, check_fits

__all__ = ["Fit", "check_fits", "fit_on_cards"]
