"""One Markdown file with what ran where, each check's outcome, and the figures."""

import platform
from datetime import date
from importlib import metadata
from pathlib import Path

import pytest

_OUTCOMES = ("passed", "skipped", "failed")  # a check's worst phase decides
_LOG_LINES = 60


class Report:
    def __init__(self, path):
        self.path = Path(path)
        self.device = "no device"
        self._figures, self._failures, self._checks = [], [], {}

    def add_figures(self, title, lines):
        self._figures += [f"### {title}", "", "```", *lines, "```", ""]

    def pytest_collection_finish(self, session):
        self._checks = {item.nodeid: [] for item in session.items}

    def pytest_collectreport(self, report):
        self._note_failure(report)

    def pytest_runtest_logreport(self, report):
        self._checks[report.nodeid].append(report)
        self._note_failure(report)
        self._write()  # each time, so that a run which is killed still leaves one

    def pytest_terminal_summary(self, terminalreporter):
        self._write()
        terminalreporter.write_line("\n".join(["", *self._figures, f"The report is in {self.path}."]))

    def _note_failure(self, report):
        if report.failed:
            logs = [line for _, text in report.sections for line in text.splitlines()[-_LOG_LINES:]]
            self._failures += [f"### {report.nodeid}", "", "````", report.longreprtext, *logs, "````", ""]

    def _write(self):
        versions = [f"Python {platform.python_version()}", *map(_version, ("torch", "celery"))]
        lines = [
            "# GPU checks",
            "",
            f"Run on {date.today()} on {self.device}, with {', '.join(versions)}.",
            "",
            "| Check | Outcome | Seconds |",
            "|---|---|--:|",
            *(_row(name, reports) for name, reports in self._checks.items()),
            *(["", "## Figures", "", *self._figures] if self._figures else []),
            *(["", "## Failures", "", *self._failures] if self._failures else []),
        ]
        self.path.write_text("\n".join(lines) + "\n")


KEY = pytest.StashKey[Report]()


def _row(name, reports):
    worst = max(reports, key=lambda each: _OUTCOMES.index(each.outcome), default=None)
    outcome = "not run" if worst is None else worst.longrepr[2] if worst.skipped else worst.outcome
    if outcome == "passed" and len(reports) == 1:
        outcome = "did not end"
    return f"| {name.partition('::')[2]} | {outcome} | {sum(each.duration for each in reports):.1f} |"


def _version(package):
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"
