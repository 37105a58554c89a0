"""Choosing among kinds of hardware: the cheapest for the whole job, of those that it fits."""

import math
from collections.abc import Callable, Sequence

from executor.cost.quotes import Quote
from executor.hardware.places import Place

type QuoteFunction = Callable[[str, Place], Quote]


class HardwareSelector:
    def __init__(self, quote: QuoteFunction) -> None:
        self.quote = quote
        self._at_least: dict[str, tuple[int, int]] = {}  # For tasks that have run out of memory.

    def costs(self, hash: str, places: Sequence[Place]) -> dict[Place, float]:
        """The places that are worth trying, with figures by which to compare them.

        If the task fits none, these are the largest, whose quotes say whether it may try all the same.
        """
        quotes = {place: self.quote(hash, place) for place in places}
        least = self._at_least.get(hash)
        if least:  # Of those that cost the same, the first is taken.
            quotes = dict(sorted(quotes.items(), key=lambda item: item[1].size))
        tests: list[Callable[[Quote], bool]] = [
            lambda quote: least is None or quote.size >= least,
            lambda quote: not quote.refusal,
        ]
        for test in tests:
            quotes = {place: quote for place, quote in quotes.items() if test(quote)} or quotes
        if fitting := {place: quote for place, quote in quotes.items() if quote.fits}:
            quotes = fitting
        else:
            largest = max((quote.size for quote in quotes.values()), default=None)
            quotes = {place: quote for place, quote in quotes.items() if quote.size == largest}
        # Where one time is unknown, prices by the hour are all that can be compared.
        all_timed = all(quote.seconds is not None for quote in quotes.values())
        usd = {
            place: quote.machine_usd if all_timed else quote.usd_an_hour for place, quote in quotes.items()
        }
        return {place: math.inf if each is None else each for place, each in usd.items()}

    def out_of_memory(self, hash: str, place: Place, places: Sequence[Place], move_up: bool) -> bool:
        """The task gets nothing smaller from now on or, with `move_up`, the next size. Is there one?"""
        size = self.quote(hash, place).size
        quotes = (self.quote(hash, other) for other in places)
        larger = [quote.size for quote in quotes if quote.size > size and not quote.refusal]
        self._at_least[hash] = min(larger) if move_up and larger else size
        return bool(larger)
