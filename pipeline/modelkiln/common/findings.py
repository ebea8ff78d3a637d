"""Collects a gate's problems, warnings and figures, before they become its result."""

from dataclasses import dataclass, field
from typing import Any

from modelkiln.common.case_result import CaseResult


@dataclass
class Findings:
    summary: str = ""
    """What was proven; the message of a gate that passes."""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    device: str | None = None
    cases: list[CaseResult] = field(default_factory=list)

    def fail(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


class NotApplicableError(Exception):
    """The gate has nothing to check here. It is reported as skipped, with this reason."""


class CannotRunError(Exception):
    """The gate applies, and lacks something that it needs. So it has proven nothing."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy


class UnusableError(Exception):
    """The files cannot be opened, so the gates that follow have nothing to look at."""
