"""What the tagger finds."""

from dataclasses import dataclass

NORMAL = "normal"
PRESENT, ABSENT, UNCERTAIN = "present", "absent", "uncertain"
STATUSES = (PRESENT, ABSENT, UNCERTAIN)


@dataclass(frozen=True, slots=True)
class Mention:
    """One concept at `text[start:end]`. Its status is "present", "absent" or "uncertain"."""

    organ: str
    concept: str
    start: int
    end: int
    status: str
