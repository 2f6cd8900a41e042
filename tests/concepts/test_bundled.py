import pytest

from dloss_hf.concepts.vocabulary import BUNDLED
from tests.concepts.reading import bundled

CHEXPERT = (
    "No Finding, Enlarged Cardiomediastinum, Cardiomegaly, Lung Opacity, Lung Lesion, Edema, Consolidation, "
    "Pneumonia, Atelectasis, Pneumothorax, Pleural Effusion, Pleural Other, Fracture, Support Devices"
)
OPENI = (
    "cardiomegaly, tortuous aorta, atherosclerosis, pleural effusion, atelectasis, opacity, "
    "airspace disease, granuloma, nodule, low lung volumes, hyperinflation, scarring, "
    "edema or congestion, degenerative change, scoliosis"
)
CT_RATE = (
    "Medical material, Arterial wall calcification, Cardiomegaly, Pericardial effusion, "
    "Coronary artery wall calcification, Hiatal hernia, Lymphadenopathy, Emphysema, Atelectasis, "
    "Lung nodule, Lung opacity, Pulmonary fibrotic sequela, Pleural effusion, Mosaic attenuation pattern, "
    "Peribronchial thickening, Consolidation, Bronchiectasis, Interlobular septal thickening"
)
PAPER_ORGANS = (
    "spleen, kidneys, gallbladder, liver, stomach, pancreas, adrenal glands, small bowel, colon, "
    "urinary bladder, prostate"
)


@pytest.mark.parametrize(
    ("name", "labels", "count"),
    [("chest-xray", CHEXPERT, 14), ("chest-xray", OPENI, 15), ("chest-ct", CT_RATE, 18)],
)
def test_each_public_label_has_a_concept_of_its_own(name, labels, count):
    assert len({bundled(name).find_concept(label) for label in labels.split(", ")}) == count


def test_the_abdomen_has_the_papers_organs():
    organs = bundled("abdominal-ct").organs
    assert sorted(organs) == sorted(PAPER_ORGANS.split(", "))
    assert sum(len(concepts.keys() - {"normal"}) for concepts in organs.values()) >= 150


@pytest.mark.parametrize("name", BUNDLED)
@pytest.mark.parametrize(
    ("template", "status"), [("{}.", "present"), ("No {}.", "absent"), ("Possible {}.", "uncertain")]
)
def test_every_phrase_gives_its_concept(name, template, status):
    vocabulary = bundled(name)
    missed = [
        (organ, phrase)
        for organ, concepts in vocabulary.organs.items()
        for concept, phrases in concepts.items()
        for phrase in phrases
        if (concept != "normal" or status == "present")
        and (organ, concept, status)
        not in {
            (found.organ, found.concept, found.status)
            for found in vocabulary.tag(template.format(phrase), organ)
        }
    ]
    assert missed == []
