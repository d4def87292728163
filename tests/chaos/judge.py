"""Which repeats and failures the faults account for, going by the journal alone."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime

# The time from a task's return to its ack, not counting while its processes or the broker are out.
ACK_SECONDS = 1.0
# A killed worker's runners, and a thawed worker or a client whose broker is back, take this long to notice.
NOTICE_SECONDS = 1.0
# A worker that is frozen for less than this keeps its claims on either broker, with the default lease.
SAFE_FREEZE = 7.0
# From the ledger's consent to a load until its loader takes the memory.
LOAD_SECONDS = 3.0
RUNNER_TRIES, WORKER_TRIES = 3, 10

OWN_PROCESS = "its runner or worker was hit"
OWN_CONNECTION = "its connection was cut"
SENT_AGAIN = "the step before it was hit, and sent it again"


@dataclass
class Span:
    """A run or a publish."""

    pid: int
    worker: str | None  # None for the client
    since: float
    until: float | None = None
    seconds: float = 0.0


class Judge:
    """A key is one try of a task, "id/retries". `claims_need_connection` is true of RabbitMQ."""

    def __init__(self, journal, *, claims_need_connection):
        self.faults = sorted((each for each in journal if each["event"] == "fault"), key=lambda f: f["since"])
        self.runs, self.sends = defaultdict(list), defaultdict(list)
        self._model_of = {each["pid"]: each["model"] for each in journal if each["event"] == "loading"}
        self._claims_need_connection = claims_need_connection
        self.leaks = [each for each in journal if each["event"] == "take" and each["purpose"] == "leak"]
        self._refusals = [each for each in journal if each["event"] == "refused"]
        for entry in journal:
            event = entry["event"]
            for key in entry.get("keys", ()):
                spans = (self.runs if event in ("run", "ran") else self.sends)[key]
                if event in ("run", "send"):
                    spans.append(
                        Span(entry["pid"], entry["worker"], entry["at"], None, entry.get("seconds", 0))
                    )
                else:
                    next(span for span in reversed(spans) if span.pid == entry["pid"]).until = entry["at"]

    def repeats(self, steps):
        """How many extra runs had each cause, and the keys that have more than their causes allow."""
        causes, unexplained = Counter(), []
        for step in steps:
            before = [f"{each.id}/{each.retries}" for each in step.after]
            for key in (f"{step.id}/{retries}" for retries in range(step.retries + 1)):
                if (extra := len(self.runs[key]) - 1) > 0:
                    excuses = self._excuses(key, before)[:extra]
                    causes.update(excuses)
                    if len(excuses) < extra:
                        unexplained.append(key)
                before = [key]
        return causes, unexplained

    def _excuses(self, key, before):
        """One for each run that a fault hit before its ack, and one for each further copy of the message."""
        runs, sends = self.runs[key], self.sends[key]
        found = [cause for run in runs if (cause := self._hit(run, runs[-1].since))]
        found += [OWN_CONNECTION for send in sends if self._was_cut(send)]
        by_client = sum(send.worker is None for send in sends)
        found += [OWN_CONNECTION] * (by_client - 1)  # it sends a job again only after an error
        senders_repeats = sum(max(0, len(self.runs[each]) - 1) for each in before)
        return found + [SENT_AGAIN] * min(len(sends) - by_client - 1, senders_repeats)

    def _hit(self, run, by):
        own = [fault for fault in self.faults if _concerns(fault, run)]
        acked = (run.until or run.since + run.seconds) + ACK_SECONDS
        for fault in own:
            since, until = fault["since"], fault["until"] + NOTICE_SECONDS
            if since > min(acked, by):
                break
            if until < run.since:
                continue
            if "broker" in fault:
                if self._claims_need_connection:
                    return OWN_CONNECTION
            elif "full" in fault:
                pass  # which may delay a task, and nothing else
            elif "freeze" not in fault["kind"] or (
                "worker" in fault and fault["until"] - since > SAFE_FREEZE
            ):
                return OWN_PROCESS
            acked += until - max(since, run.since)
        return None

    def _was_cut(self, send):
        """The broker may have taken a message whose answer never came, and the sender then tries again."""
        until = send.until or send.since + ACK_SECONDS
        return any("broker" in f and f["since"] <= until and send.since <= f["until"] for f in self.faults)

    def was_exhausted(self, step, died_at):
        """Whether enough faults struck in its lifetime. A try that ended during a load has no run."""
        sent_at = min((send.since for send in self.sends[f"{step.id}/0"]), default=died_at)
        faults = [fault for fault in self.faults if sent_at <= fault["since"] <= died_at]
        kills = [fault["runners"][0] for fault in faults if fault["kind"] in ("kill runner", "crash")]
        lost = [f for f in faults if "worker" in f or ("broker" in f and self._claims_need_connection)]
        return (
            sum(self._model_of[pid] == step.model for pid in kills) >= RUNNER_TRIES
            or len(lost) >= WORKER_TRIES
        )

    def refusals_by_leaks(self):
        """How often a card was full for a leak, or for a load whose room a leak had just taken."""
        return sum(
            any(
                leak["card"] == each["card"] and 0 <= each["at"] - leak["at"] < LOAD_SECONDS
                for leak in self.leaks
            )
            or each["purpose"] == "leak"
            for each in self._refusals
        )

    def ran_early(self, step):
        runs, sends = self.runs[f"{step.id}/0"], self.sends[f"{step.id}/0"]
        # Its ETA was fixed a moment before the journal heard of it.
        return bool(step.countdown and runs) and runs[0].since < sends[0].since + step.countdown - 0.4

    def story(self, key):
        """Its sends and runs, and the faults that came near them, for a person to read."""
        lines = [
            (
                span.since,
                f"{what} by {span.pid} of {span.worker or 'the client'}, {_length(span.since, span.until)}",
            )
            for what, spans in (("sent", self.sends[key]), ("run", self.runs[key]))
            for span in spans
        ]
        for fault in self.faults:
            if any(_is_near(fault, span) for span in (*self.runs[key], *self.sends[key])):
                victim = fault.get("worker") or fault.get("runners", "")
                lines.append(
                    (fault["since"], f"{fault['kind']} {victim}, {_length(fault['since'], fault['until'])}")
                )
        return "".join(f"\n    {_clock(at)} {text}" for at, text in sorted(lines))


def _concerns(fault, span):
    everyone = "broker" in fault or "full" in fault
    return everyone or fault.get("worker", "") == span.worker or span.pid in fault.get("runners", ())


def _is_near(fault, span):
    return _concerns(fault, span) and fault["since"] - 30 < span.since < fault["until"] + 5


def _length(since, until):
    return f"for {until - since:.3f} s" if until else "unfinished"


def _clock(at):
    return datetime.fromtimestamp(at).time().isoformat("milliseconds")
