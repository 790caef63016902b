"""Collects what a quick check found, and what it could not look at."""

from dataclasses import dataclass, field
from typing import Any

from expcore.commands.verify.findings import MetricChange, SettingChange
from expcore.commands.verify.verdicts import FORMAT, changes_table, packages_note
from expcore.util.text import Block, Heading, Table

_MEANINGS = {
    "consistent": "Nothing speaks against the committed results. Only a full rerun proves them.",
    "records only": "The records agree with each other, but nothing could be computed again.",
    "differs": "The committed results do not hold.",
}


@dataclass
class QuickOutcome:
    revision: str
    commit: str
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    differences: list[MetricChange] = field(default_factory=list)
    packages: list[SettingChange] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    replayed: bool = False
    rescored: bool = False

    @property
    def verdict(self) -> str:
        return (
            "differs" if self.problems else "consistent" if self.replayed or self.rescored else "records only"
        )

    @property
    def passed(self) -> bool:
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        differences = [{**vars(each), "within": each.within} for each in self.differences]
        head = {"format": FORMAT, "verdict": self.verdict, "passed": self.passed, "quick": True}
        return {**head, **vars(self), "differences": differences}

    def to_blocks(self) -> list[Block]:
        found = {"FAILED": self.problems, "checked": self.checked, "not checked": self.not_checked}
        blocks: list[Block] = [
            Heading(f"{self.revision} ({self.commit[:7]}): {self.verdict}"),
            _MEANINGS[self.verdict],
            Table(["outcome", "what"], [[word, line] for word, lines in found.items() for line in lines]),
        ]
        if beyond := [each for each in self.differences if not each.within]:
            blocks.append(changes_table(beyond))
        if self.stale:
            blocks.append(f"dvc.lock is stale ({'; '.join(self.stale)}). Run `dvc repro`, and commit.")
        return blocks + packages_note(self.packages)
