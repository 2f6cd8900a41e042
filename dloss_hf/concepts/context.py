"""The organs that a finding may belong to when its sentence names none."""

from dataclasses import dataclass

from dloss_hf.concepts.lexicon import Concept, Entry, Owners


@dataclass(slots=True)
class Context:
    default: tuple[Owners, ...] = ()  # from the caller
    heading: tuple[Owners, ...] = ()
    recent: tuple[Owners, ...] = ()  # what the last sentences spoke of

    @property
    def is_elsewhere(self) -> bool:
        """Whether the heading names no organ of the vocabulary: "Upper abdomen:" in a chest report."""
        return bool(self.heading) and not any(isinstance(topic[-1], str) for topic in self.heading)

    def meanings(self, entry: Entry, *, use_recent: bool = False) -> list[Concept]:
        topics = self.heading or self.default
        if use_recent and not topics:
            topics = self.recent
        elif use_recent and len(topics) > 1:
            allowed = {owner for topic in topics for owner in topic}
            topics = tuple(topic for topic in self.recent if not allowed.isdisjoint(topic)) or topics
        return [concept for topic in topics for concept in entry.meanings(topic)]
