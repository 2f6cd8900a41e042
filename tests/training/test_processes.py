import subprocess
import sys

import pytest
import torch

from tests.training import families, runs
from tests.training.on_two_processes import evaluated, scenarios


# On CPUs, Transformers 4 cannot shard.
@pytest.mark.parametrize("strategy", ["ddp"] if families.IS_OLD else ["ddp", "fsdp2"])
def test_two_processes_take_the_hand_written_step_and_resume(strategy, tmp_path, pytestconfig, subtests):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launch, "--nproc-per-node=2", "-m", "tests.training.on_two_processes", tmp_path, strategy]
    subprocess.run(["timeout", "420", *command], cwd=pytestconfig.rootpath, check=True)

    for name, scenario in scenarios(strategy).items():
        with subtests.test(name):
            family, result = scenario.get("family", "llama"), torch.load(tmp_path / f"{name}.pt")
            expected = families.build(family, scenario.get("lora", False))
            rows = scenario.get("rows", families.ROWS)
            terms = runs.hand_step(expected, family, rows)
            runs.assert_same_weights(result["weights"], expected)
            for term, value in terms.items():
                assert result["log"][runs.logged_key(term)] == pytest.approx(value, abs=1e-4)
            after = runs.hand_terms(expected, family, evaluated(rows))["loss"].item()
            assert result["eval"]["eval_loss"] == pytest.approx(after, rel=1e-4)
