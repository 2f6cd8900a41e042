"""What the tagger finds."""

from dataclasses import dataclass

NORMAL = "normal"
PRESENT, ABSENT, UNCERTAIN = "present", "absent", "uncertain"
STATUSES = (PRESENT, ABSENT, UNCERTAIN)


@dataclass(frozen=True, slots=True)
class Mention:
    """One concept at `text[start:end]`. Its status is "present", "absent" or "uncertain".

    An `implied` mention is a wider concept that the words at its span imply but do not name:
    "consolidation" is also airspace disease.
    """

    organ: str
    concept: str
    start: int
    end: int
    status: str
    implied: bool = False
