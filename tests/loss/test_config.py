import json

import pytest
from transformers import HfArgumentParser

from dloss_hf import DiagnosticLossConfig, DlossError


def test_the_papers_settings():
    config = DiagnosticLossConfig.paper()
    assert (config.lambda_pos, config.lambda_neg, config.tau, config.mass_floor) == (0.001, 0.00025, 8, 1e-6)
    assert (config.lambda_clause, config.lambda_grounding, config.abnormal_weight) == (0, 0, 1)
    assert (config.token_sets, config.target_rules) == ("all", "paper")


@pytest.mark.parametrize(
    "setting",
    [
        *({"lambda_pos": value} for value in (-1, float("nan"), float("inf"), "0.1", True)),
        *({"tau": 0}, {"abnormal_weight": 0}, {"mass_floor": 0.5}),
        *({"head": "sparse"}, {"neg_pooling": "max"}, {"response_template": " "}),
    ],
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(DlossError, match=next(iter(setting))):
        DiagnosticLossConfig(**setting)


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(DlossError, match="lambda_pos"):
        DiagnosticLossConfig.paper(lamda_pos=1)
    with pytest.raises(DlossError, match="lambda_pos"):
        DiagnosticLossConfig().lamda_pos = 1


def test_the_argument_parser_reads_it():
    flags = ["--lambda_pos", "0.5", "--pos_pooling", "max", "--response_template", "Report:"]
    (config,) = HfArgumentParser(DiagnosticLossConfig).parse_args_into_dataclasses(flags)
    assert config == DiagnosticLossConfig(lambda_pos=0.5, pos_pooling="max", response_template="Report:")


def test_it_is_saved_with_a_version_and_a_newer_one_is_refused(tmp_path):
    DiagnosticLossConfig.paper(tau=4).save_pretrained(tmp_path)
    assert DiagnosticLossConfig.from_pretrained(tmp_path) == DiagnosticLossConfig.paper(tau=4)
    path = tmp_path / "dloss_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 2}))
    with pytest.raises(DlossError, match="Upgrade"):
        DiagnosticLossConfig.from_pretrained(tmp_path)
