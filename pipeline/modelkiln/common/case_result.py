"""The result of one of the user's cases."""

from pydantic import BaseModel

from modelkiln.common.wording import shown


class CaseResult(BaseModel):
    """One case's prompt, reply and verdict.

    It holds the user's own text, so it goes only into reports, unless the recipe asks to record it.
    """

    id: str
    """A digest of the prompt and the expectation."""
    line: int
    name: str
    prompt: str
    expectation: str
    reply: str
    fault: str | None
    source_reply: str | None = None
    source_passes: bool | None = None
    """Whether the source passes the case, or None if it has not answered it."""

    def in_words(self) -> str:
        return "\n".join(
            [
                f"line {self.line}: {self.fault or 'passed'}",
                f"  prompt:   {shown(self.prompt)}",
                f"  expected: {self.expectation}",
                f"  reply:    {shown(self.reply)}",
                *([f"  source:   {self._of_source()}"] if self.fault else []),
            ]
        )

    def _of_source(self) -> str:
        if self.source_passes is None:
            return "has not answered it"
        verdict = "passes it" if self.source_passes else "fails it too"
        return f"{verdict}: {shown(self.source_reply or '')}"
