"""Whose finding it is where the sentence names no organ."""

from dataclasses import dataclass

from dloss_hf.concepts.lexicon import Concept, Entry, Owners


@dataclass(slots=True)
class Context:
    default: tuple[Owners, ...] = ()  # from the caller
    heading: tuple[Owners, ...] = ()
    recent: tuple[Owners, ...] = ()  # what the last sentences spoke of

    def meanings(self, entry: Entry, *, use_recent: bool = False) -> list[Concept]:
        topics = self.heading or self.default
        if use_recent and not topics:
            topics = self.recent
        elif use_recent and len(topics) > 1:
            allowed = {owner for topic in topics for owner in topic}
            topics = tuple(topic for topic in self.recent if not allowed.isdisjoint(topic)) or topics
        return [concept for topic in topics for concept in entry.meanings(topic)]
