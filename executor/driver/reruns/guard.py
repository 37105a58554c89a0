"""Stopping a launch that would redo much finished work for an edit alone, and recording why steps run."""

import os
import sys

from executor.config.settings import HANDED_OVER, Settings
from executor.driver.reruns.explainer import Explainer
from executor.driver.reruns.last_launch import LastLaunch, what_to_run
from executor.driver.reruns.prompt import RerunChoice, ask, by_reason
from executor.errors import UsageError
from executor.explain import reasons, redone
from executor.plan.planner import NEW
from executor.plan.state import StepState
from executor.store.ledger import Ledger


class RerunGuard:
    def __init__(self, explainer: Explainer, settings: Settings, answer: RerunChoice) -> None:
        self.answer = answer
        self._explainer, self._settings = explainer, settings
        self._redone: dict[str, str] = {}
        self._seconds: dict[str, float] = {}  # Of the work that an edit has cost, over all rounds.
        self._recorded: set[str] = set()

    def confirm(self) -> None:
        """Ask the user, if an edit would redo much work. Raises unless they choose to rerun or to keep."""
        if self.answer.keep or not self._explainer.differences:
            return
        reusable = self._explainer.keepable(for_keeping=False).reusable
        self._seconds |= {hash: work.seconds for hash, work in reusable.items()}
        seconds = sum(self._seconds.values())
        is_agreed = self.answer.yes or HANDED_OVER in os.environ  # Whoever handed it over was asked.
        if reusable and seconds > self._settings.ask_seconds and not is_agreed:
            self.save_command(was_stopped=True)
            steps = [(work.node.name, work.difference.reason) for work in reusable.values()]
            given = ask(steps, seconds, self.answer.in_code)
            self.answer = RerunChoice(given.yes, given.keep, self.answer.in_code)
            refused = self._explainer.keepable(for_keeping=True).refused if given.keep else {}
            if unkept := [(work.node.name, refused[h]) for h, work in reusable.items() if h in refused]:
                raise UsageError(
                    f"Nothing was started, as `stepwell keep` would refuse:\n{by_reason(unkept)}"
                )
        if not self.answer.keep:
            for work in reusable.values():
                self._redone |= redone.marks(work.difference)

    def print_reasons(self, planned: list[StepState]) -> None:
        if any(step.node.hash in self._explainer.differences for step in planned):
            lines = by_reason((step.node.name, step.why or NEW) for step in planned)
            print(f"Why steps run:\n{lines}", flush=True)

    def record_reasons(self, ledger: Ledger, planned: list[StepState]) -> None:
        """Write to the store why these steps run, and which keepable work is being redone."""
        fresh = {s.node.hash: self._explainer.reason(s) for s in planned if s.node.hash not in self._recorded}
        self._recorded.update(fresh)
        reasons.record(ledger, fresh, self._redone)
        self._redone = {}

    def save_command(self, was_stopped: bool) -> None:
        """Make this launch the one that a bare `stepwell why` or `keep` is about."""
        if not self.answer.in_code:
            LastLaunch(what_to_run(sys.orig_argv[1:]), self._settings.store, was_stopped).save()
        elif was_stopped:
            LastLaunch.forget()
