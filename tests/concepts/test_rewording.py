"""A finding's status survives rewording that leaves the meaning alone. The sentences are drawn at random."""

import random
import textwrap

import pytest

from tests.concepts.reading import bundled

NOUNS = {
    "pleural effusion": ("effusion", "effusions"),
    "pneumothorax": ("pneumothorax", "pneumothoraces"),
    "nodule": ("nodule", "nodules"),
    "opacity": ("opacity", "opacities"),
    "fracture": ("rib fracture", "rib fractures"),
    "support devices": ("catheter", "catheters"),
}
# {0} is a list of findings, {be} and {have} agree with it, and {is} has another subject.
FRAMES = [
    ("There {be} {0}", "and", "present"),
    ("The {0} {be} seen", "and", "present"),
    ("The {0} {have} not changed", "and", "present"),
    ("There {is} gradual resolution of the {0}", "and", "present"),
    ("The position of the {0} {is} not well seen", "and", "present"),
    ("There {be} no {0}", "or", "absent"),
    ("No {0} {be} identified", "or", "absent"),
    ("The film {is} negative for {0}", "or", "absent"),
    ("The lungs {be} free of {0}", "and", "absent"),
    ("{0} {be} not seen", "and", "absent"),
    ("The {0} {have} resolved", "and", "absent"),
    ("There {is} interval removal of the {0}", "and", "absent"),
    ("The shadow {is} suspicious for {0}", "or", "uncertain"),
    ("{0} {be} not excluded", "or", "uncertain"),
    ("This can represent {0}", "or", "uncertain"),
]
FORMS = {
    "be": (["is", "was", "has been"], ["are", "were", "have been"]),
    "have": (["has", "had"], ["have", "had"]),
}
PLACEHOLDERS = ["___", "XXXX", "[**2101-3-4**]", "[**Clip Number (Radiology) 7**]", "<DATE>"]


def sentence(rng, frame, joint, concepts, dash=None):
    number = rng.randrange(2)
    *others, last = [NOUNS[concept][number] for concept in rng.sample(concepts, len(concepts))]
    closing = f"{rng.choice([',', '']) * (len(others) > 1)} {joint} "
    listed = dash.join([*others, last]) if dash else closing.join(filter(None, [", ".join(others), last]))
    verbs = {name: rng.choice(forms[number or bool(others)]) for name, forms in FORMS.items()}
    text = frame.format(listed, **verbs, **{"is": rng.choice(FORMS["be"][0])})
    return f"{text[0].upper()}{text[1:]}."


def statuses(text):
    return {
        (found.concept, found.status) for found in bundled("chest-xray").tag(text) if found.concept in NOUNS
    }


@pytest.mark.parametrize(("frame", "joint", "status"), FRAMES)
def test_copula_tense_number_order_dash_wrap_and_placeholder(frame, joint, status):
    rng = random.Random(frame)
    for _ in range(60):
        concepts = rng.sample(sorted(NOUNS), rng.randint(1, 4))
        text = sentence(rng, frame, joint, concepts)
        rewordings = [
            text,
            sentence(rng, frame, joint, concepts, rng.choice(["-", " - ", "\u2013", " \u2014 ", "/"])),
            textwrap.fill(text, rng.randint(15, 40), break_long_words=False),
            f"{text[:-1]} on {rng.choice(PLACEHOLDERS)}.",
            f"{rng.choice(PLACEHOLDERS)} {text}",
        ]
        for reworded in rewordings:
            assert statuses(reworded) == {(concept, status) for concept in concepts}, reworded
