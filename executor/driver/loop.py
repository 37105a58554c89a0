"""The loop that carries out a plan: it joins the scheduler's decisions to a backend and to the store.

The driver holds nothing that matters. It never claims or commits, and another can replace it at any time.
"""

import dataclasses
import time
from collections.abc import Callable, Mapping

from executor.backends import Backend
from executor.driver.display.progress import Display
from executor.driver.foreign import ForeignAttempts
from executor.driver.supervisor import Submission, Supervisor
from executor.errors import UsageError
from executor.hardware.places import LOCAL, Place
from executor.plan.cutoff import EarlyCutoff
from executor.plan.state import State, StepTable
from executor.plan.variants import ReadsChecker
from executor.schedule.scheduler import Scheduler
from executor.store import space
from executor.store.appended import join_parts, read_blocks, read_history
from executor.store.heartbeat import Status
from executor.store.leases import Observer
from executor.store.ledger import Commit, Ledger
from executor.store.records import Claim, Ending, Outcome
from executor.worker.failures import output_shows_oom
from executor.worker.jobs import ClaimLost, ContactLost, Died, Ended, Event, Job, Pause, Queued, Update
from executor.worker.logs import wait_for_log
from executor.worker.workspace import Workspace

_TICK_SECONDS = 0.2
_INTERRUPTED = "Stopping: running steps may checkpoint first. Interrupt again to end them now."
_CANCELLED = "It was cancelled. Its checkpoints are kept, so running it again resumes it."

type MakeJob = Callable[[str, int, dict[str, Commit], Place], Job]


class Driver:
    """Runs one scheduler's tasks to their end. `replacing` is the plan's: attempts that do not count."""

    def __init__(
        self,
        steps: StepTable,
        replacing: Mapping[str, int],
        checker: ReadsChecker,
        cutoff: EarlyCutoff,
        scheduler: Scheduler,
        ledger: Ledger,
        backend: Backend,
        display: Display,
        make_job: MakeJob,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.must_replan = False
        self._steps, self._replacing, self._scheduler, self._ledger = steps, replacing, scheduler, ledger
        self._backend, self._display, self._make_job, self._clock = backend, display, make_job, clock
        self._checker, self._cutoff, self._observer = checker, cutoff, Observer(ledger)
        self._submissions: dict[str, Submission] = {}
        self._supervisor = Supervisor(backend, scheduler, self._observer, clock)
        self._foreign = ForeignAttempts(ledger, self._observer, clock)
        self._submitted = checker.trusted  # The ids of our claims.
        self._cancelled: set[str] = set()
        self._stopping = self._saw_a_stop = False

    def start_ready(self) -> bool:
        """Start what can start. Returns whether there is anything to wait for."""
        while started := self._scheduler.next_start():
            self._start(*started)
        self._show()
        may_yet_start = not self._scheduler.halted and (self._foreign or self._scheduler.has_ready)
        return bool(self._submissions or may_yet_start)

    def poll(self) -> None:
        """Wait a moment for the backend's events, handle them, and enforce deadlines."""
        for event in self._backend.poll(_TICK_SECONDS):
            self._handle(event)
        for hash in self._foreign.due():
            self._poll_foreign(hash)
        for hash, submission in self._submissions.items():
            self._supervisor.supervise(submission, self._steps[hash].status)

    def stop(self, announcement: str = _INTERRUPTED) -> None:
        """Start nothing more, and ask the running steps to checkpoint."""
        if not self._stopping:
            self._stopping, self._scheduler.halted = True, "Interrupted."
            for submission in self._submissions.values():
                self._supervisor.give_notice(submission)
            claims = self._foreign.claims()
            for claim in claims:
                self._cancel_through_store(claim)
            self._display.say(announcement)
            if any(claim.id not in self._submitted for claim in claims):
                self._display.say("Steps that another driver started go on. `stepwell cancel` stops those.")

    def cancel(self, hashes: set[str]) -> None:
        for hash in (hashes & self._scheduler.tasks.keys()) - self._cancelled:
            self._cancelled.add(hash)
            if hash in self._submissions:
                self._supervisor.give_notice(self._submissions[hash])
            elif self._steps[hash].state in (State.PLANNED, State.ELSEWHERE):
                self._foreign.discard(hash)
                self._fail(hash, _CANCELLED)

    def saw_a_stop(self) -> bool:
        """Whether an attempt has stopped since the last call. If cancelled, it must not start again."""
        heard, self._saw_a_stop = self._saw_a_stop, False
        return heard

    def waiting(self) -> dict[str, str]:
        """Why each step that has its inputs is not running."""
        reasons = self._scheduler.waiting()
        for hash, submission in self._submissions.items():
            if submission.began is None and (place := submission.job.place).demand:
                verb = "waiting for a free" if submission.queued else "starting on"
                detail = f" ({submission.queue_reason})" if submission.queue_reason else ""
                reasons[hash] = f"{verb} {place.demand} in {place.region}{detail}"
        return reasons

    def _start(self, hash: str, place: Place | UsageError) -> None:
        head = self._steps[hash].head
        if commit := self._usable_commit(hash):
            self._finish(hash, commit, State.CACHED)
        elif not head.ended:
            self._follow_foreign(hash, head.attempt)
        elif (reused := self._cut_off(hash)) and reused.outcome is Outcome.DONE:
            self._finish(hash, Commit(reused.attempt, reused.id), State.CACHED)
        elif isinstance(place, UsageError):
            self._fail(hash, str(place))
        elif error := self._would_miss_a_file(hash, place.region):
            self._fail(hash, error)
        else:
            self._submit(hash, place, reused)

    def _would_miss_a_file(self, hash: str, region: str) -> str | None:
        """The error with which a result was refused before, if running it in `region` would repeat that."""
        if region not in self._checker.uploads:
            return None
        variants = self._steps[hash].head.built_on(self._input_ids(hash))
        newest = next((each for each in variants if each.commit.attempt > self._replacing.get(hash, 0)), None)
        return self._checker.left_out(newest.reads, region) if newest else None

    def _cut_off(self, hash: str) -> Ending | None:
        """Take over earlier work on the same inputs, unless the step is forced or this is a retry."""
        is_forced = self._steps[hash].attempts <= self._replacing.get(hash, -1)
        if (
            is_forced
            or self._scheduler.failure_counts.get(hash)
            or not (reused := self._cutoff.take_over(hash))
        ):
            return None
        self._steps.set_head(hash, self._steps[hash].head.after(reused))
        return reused

    def _submit(self, hash: str, place: Place, reused: Ending | None) -> None:
        attempt = self._steps[hash].attempts + 1
        try:
            job = self._make_job(hash, attempt, self._steps.input_commits(hash), place)
        except UsageError as error:
            self._fail(hash, str(error))
            return
        if reused and job.pause and self._has_paused_at(job.pause, reused):
            self._steps.progressed(hash, Status("", *(reused.progress or ())), reused.region)
            self._scheduler.ended(hash, Outcome.PAUSED)
            return
        oom_retries = self._scheduler.failure_counts[hash][Outcome.OUT_OF_MEMORY]
        job = dataclasses.replace(job, oom_retries=oom_retries, index_key=self._cutoff.index_key(hash))
        self._steps.started(hash, place.region)
        self._steps.set_log(hash, job.claim.log)
        self._submissions[hash] = Submission(job, self._clock())
        self._submitted.add(job.claim.id)
        self._backend.submit(job)

    def _has_paused_at(self, pause: Pause, ending: Ending) -> bool:
        if ending.outcome is not Outcome.PAUSED:
            return False
        target = pause.target(ending.progress[1] if ending.progress else 0)
        rows = read_history(self._ledger.files, f"{ending.folder}.work/history.jsonl")
        return any(pause.metric in row and row["_step"] >= target for row in rows)

    def _handle(self, event: Event) -> None:
        submission = self._submissions[event.hash]
        match event:
            case Update():
                submission.began = self._clock() if submission.began is None else submission.began
                self._update(event.hash, event.status, submission.job.place.region)
            case Queued():
                submission.queued, submission.queue_reason = True, event.reason
                submission.is_starting = event.is_starting
            case Ended():
                self._attempt_ended(event.ending, self._submissions.pop(event.hash))
            case Died():
                self._record_death(event, self._submissions.pop(event.hash))
            case ClaimLost():
                del self._submissions[event.hash]
                if event.discard_worker:
                    self._scheduler.capacity.avoid_region(event.hash)
                self._follow_foreign(event.hash, submission.job.claim.attempt)
            case ContactLost():
                del self._submissions[event.hash]
                self._scheduler.capacity.avoid_region(event.hash)
                if claim := self._ledger.claim(event.hash, submission.job.claim.attempt):
                    if submission.noticed is not None:
                        self._cancel_through_store(claim)
                    self._follow_foreign(event.hash, claim.attempt)
                else:
                    self._scheduler.requeue(event.hash)

    def _cancel_through_store(self, claim: Claim) -> None:
        """Give notice through the store to an attempt of ours that the backend has lost touch with."""
        if claim.id in self._submitted:
            with space.unless_full():  # Then it cannot renew its lease either, and ends itself.
                self._ledger.files.mark(claim.cancel)

    def _update(self, hash: str, status: Status, region: str) -> None:
        self._steps.progressed(hash, status, region)
        if status.advanced:
            self._scheduler.advanced(hash, saved=status.checkpointed)

    def _record_death(self, death: Died, submission: Submission) -> None:
        wanted = submission.job.claim
        claim = self._ledger.claim(death.hash, wanted.attempt)
        if claim is None or claim.id != wanted.id:
            self._steps.set_log(death.hash, None)
            error = f"The worker did not start. {death.reason}"
            self._attempt_ended(wanted.ending(Outcome.UNSTARTED, error=error), submission)
            return
        outcome, cause = submission.cause_of(death)
        try:
            if submission.job.place.region == LOCAL:
                workspace = Workspace(self._ledger, claim)
                wait_for_log(workspace.log)
                workspace.upload_logs()
                workspace.close(committed=False)
            if outcome is Outcome.FAILED and "SIGABRT" in (cause or ""):  # Native code cannot raise.
                log = b"".join(read_blocks(self._ledger.files, claim.log)).decode(errors="replace")
                outcome = Outcome.OUT_OF_MEMORY if output_shows_oom(log) else outcome
            ending = self._ledger.end(claim.ending(outcome, error=cause))
            join_parts(self._ledger.files, claim.log)  # So that the path in its error leads somewhere.
        except OSError as error:
            self._fail_if_full(death.hash, error)
        else:
            self._attempt_ended(ending, submission)

    def _attempt_ended(self, ending: Ending, submission: Submission | None = None) -> None:
        hash, outcome = ending.hash, ending.outcome
        self._observer.forget(hash)
        self.must_replan |= outcome is Outcome.SUPERSEDED
        self._saw_a_stop |= outcome is Outcome.STOPPED
        if outcome is Outcome.SUPERSEDED and ending.error and ending.error == self._steps[hash].error:
            self._fail(hash, f"{ending.error} That is the second time: find out what removes its files.")
            return
        self._steps.ended(ending)
        is_final = outcome in (Outcome.DONE, Outcome.FAILED, Outcome.PAUSED)
        if is_final and (error := self._checker.left_out(ending.reads, ending.region)):
            self._fail(hash, "\n".join(filter(None, [ending.error, error])))
            return
        if outcome is Outcome.DONE:
            self._finish(hash, Commit(ending.attempt, ending.id), State.DONE)
            return
        if outcome in (Outcome.LOST, Outcome.STOPPED, Outcome.UNSTARTED):
            self._scheduler.capacity.avoid_region(hash)
        if hash in self._cancelled:
            self._fail(hash, _CANCELLED)
        elif submission and submission.withdrawn:
            self._scheduler.requeue(hash)
        elif submission and submission.timed_out and outcome is Outcome.STOPPED:
            self._retry_or_fail(hash, Outcome.FAILED, submission.timeout_error)
        else:
            self._retry_or_fail(hash, outcome, ending.error)

    def _retry_or_fail(self, hash: str, outcome: Outcome, error: str | None) -> None:
        self._scheduler.ended(hash, outcome, error or "")
        step = self._steps[hash]
        if step.state is State.FAILED and outcome is not Outcome.FAILED:
            tries = self._scheduler.failure_counts[hash][outcome]
            verdict = f"Gave up after {tries} attempts ended ({outcome}) and saved no progress."
            error = f"{error}\n{verdict}" if error else verdict
        elif step.state is State.PLANNED:
            where = "" if step.region == LOCAL else f" in {step.region}"
            sequel = "" if self._scheduler.halted else "; trying again"
            self._display.say(f"{step.node.name}: an attempt ended{where} ({outcome}){sequel}.")
        self._steps.set_error(hash, error)

    def _finish(self, hash: str, commit: Commit, state: State) -> None:
        self._steps.committed(hash, commit)
        self._scheduler.finished(hash, state)

    def _fail(self, hash: str, error: str) -> None:
        self._steps.set_error(hash, error)
        self._scheduler.failed(hash, None if error == _CANCELLED else error)

    def _fail_if_full(self, hash: str, error: OSError) -> None:
        """Fail a step whose ending cannot be recorded on a full disk. The next launch records it."""
        if not space.is_full(error):
            raise error
        self._fail(hash, space.full_message(error.filename))

    def _follow_foreign(self, hash: str, attempt: int) -> None:
        self._steps.started(hash, self._steps[hash].region)
        self._foreign.add(hash, attempt)
        self._scheduler.held_elsewhere(hash)
        self._poll_foreign(hash)

    def _poll_foreign(self, hash: str) -> None:
        try:
            seen = self._foreign.poll(hash)
        except OSError as error:
            self._foreign.discard(hash)
            self._fail_if_full(hash, error)
            return
        if isinstance(seen, Ending):
            self._foreign_ended(seen)
        else:
            claim, status = seen
            head = self._steps[hash].head._replace(attempt=claim.attempt, ended=False)
            self._steps.set_head(hash, head)
            self._update(hash, status, claim.region)

    def _foreign_ended(self, ending: Ending) -> None:
        hash = ending.hash
        self._saw_a_stop |= ending.outcome is Outcome.STOPPED
        self._steps.set_head(hash, self._ledger.head(hash))
        if ending.id in self._submitted and self._checker.left_out(ending.reads, ending.region):
            self._attempt_ended(ending)
        elif commit := self._usable_commit(hash):
            self._finish(hash, commit, State.DONE if commit.id in self._submitted else State.CACHED)
        elif ending.outcome is Outcome.LOST or self._is_our_failure(ending):
            self._steps.set_log(hash, f"{ending.folder}.work/log.txt")
            self._attempt_ended(ending)
        else:
            self._scheduler.requeue(hash)

    def _is_our_failure(self, ending: Ending) -> bool:
        """Whether another driver's failure counts as ours. A retry by each driver would only multiply it."""
        same_work = (
            ending.inputs == self._input_ids(ending.hash)
            and ending.attempt > self._replacing.get(ending.hash, 0)
            and not self._checker.changed(self._steps[ending.hash].node, ending.reads, ending.id)
        )
        cancelled = ending.hash in self._cancelled and ending.outcome is not Outcome.DONE
        return cancelled or (same_work and ending.outcome is Outcome.FAILED)

    def _usable_commit(self, hash: str) -> Commit | None:
        step, above = self._steps[hash], self._replacing.get(hash, 0)
        self._checker.refresh()  # An input that has just run may have written what this step reads.
        chosen = self._checker.choose(step.node, step.head, self._input_ids(hash), above)
        return chosen if isinstance(chosen, Commit) else None

    def _input_ids(self, hash: str) -> dict[str, str]:
        return {other: commit.id for other, commit in self._steps.input_commits(hash).items()}

    def _show(self) -> None:
        for hash in self._scheduler.changes():
            self._display.changed(self._steps[hash])
        self._display.tick()
