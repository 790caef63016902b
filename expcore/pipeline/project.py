"""Projects' own scripts import `Project` from here."""

from expcore.plan.project import Project

__all__ = ["Project"]
