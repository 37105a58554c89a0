"""Selects hardware for a step: the cheapest for the whole job, among those that it fits on."""

import math
from collections.abc import Callable, Sequence

from executor.cost.quotes import Quote
from executor.hardware.places import Place

type QuoteFunction = Callable[[str, Place], Quote]


class HardwareSelector:
    def __init__(self, quote: QuoteFunction) -> None:
        self.quote = quote
        self._min_size: dict[str, tuple[int, int]] = {}  # For tasks that have run out of memory.

    def costs(self, hash: str, places: Sequence[Place]) -> dict[Place, float]:
        """Return the places worth trying, each with a comparable cost.

        If the task fits nowhere, these are the largest, whose quotes say whether it may try anyway.
        """
        quotes = {place: self.quote(hash, place) for place in places}
        min_size = self._min_size.get(hash)
        if min_size:  # Ties in cost go to the smallest.
            quotes = dict(sorted(quotes.items(), key=lambda item: item[1].size))
        tests: list[Callable[[Quote], bool]] = [
            lambda quote: min_size is None or quote.size >= min_size,
            lambda quote: not quote.refusal,
        ]
        for test in tests:
            quotes = {place: quote for place, quote in quotes.items() if test(quote)} or quotes
        if fitting := {place: quote for place, quote in quotes.items() if quote.fits}:
            quotes = fitting
        else:
            largest = max((quote.size for quote in quotes.values()), default=None)
            quotes = {place: quote for place, quote in quotes.items() if quote.size == largest}
        # If any runtime is unknown, only hourly prices can be compared.
        all_timed = all(quote.seconds is not None for quote in quotes.values())
        usd = {
            place: quote.machine_usd if all_timed else quote.usd_an_hour for place, quote in quotes.items()
        }
        return {place: math.inf if each is None else each for place, each in usd.items()}

    def out_of_memory(self, hash: str, place: Place, places: Sequence[Place], move_up: bool) -> bool:
        """Rule out smaller hardware, and with `move_up` this size too. Returns whether a larger exists."""
        size = self.quote(hash, place).size
        quotes = (self.quote(hash, other) for other in places)
        larger = [quote.size for quote in quotes if quote.size > size and not quote.refusal]
        self._min_size[hash] = min(larger) if move_up and larger else size
        return bool(larger)
