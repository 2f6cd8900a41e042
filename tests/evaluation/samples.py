"""Small made-up test sets."""

import json
import random

FINDINGS = {
    "cardiomegaly": ("The heart shows cardiomegaly.", "The heart is normal in size."),
    "nodule": ("There is a small lung nodule.", "The lungs are clear."),
    "pleural effusion": ("A left pleural effusion is seen.", "No pleural effusion."),
    "pneumothorax": ("There is an apical pneumothorax.", "There is no pneumothorax."),
}
QUICK = "bleu4,rouge_l,cider"


def report(present):
    return " ".join(wording[name not in present] for name, wording in FINDINGS.items())


def noisy_rows(studies, skill, seed):
    """A model that sees each finding with probability `skill`, and otherwise guesses. The truth is fixed."""
    truth, model = random.Random(0), random.Random(seed + 1)
    rows = []
    for number in range(studies):
        true = {name for name in FINDINGS if truth.random() < 0.3}
        said = {
            name for name in FINDINGS if (name in true if model.random() < skill else model.random() < 0.3)
        }
        site = "external" if number % 3 == 0 else "internal"
        rows.append({"id": f"s{number}", "prediction": report(said), "reference": report(true), "site": site})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
