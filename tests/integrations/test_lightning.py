"""Lightning on two processes. Each result is a pair: rank 0's and rank 1's."""

import lightning as L
import pytest
import torch

import sparsewire as sw
from sparsewire.integrations.lightning import SharedStrategy
from tests.integrations import lightning_jobs
from tests.integrations.probes import by_scenario, run_each


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return by_scenario(sw.launch(run_each, 2, lightning_jobs.SCENARIOS, tmp_path_factory.mktemp("lightning")))


def test_validation_and_the_checkpoint_see_one_model(results):
    first, second = results["everything"]
    assert first["weights"] == second["weights"] == first["saved"]
    assert first["validated"] == second["validated"] and len(set(first["validated"])) == 2
    assert first["logged"]["held_out"][1] < first["logged"]["held_out"][0] < 1


def test_precision_clipping_and_accumulation(results):
    for result in results["everything"]:
        assert result["dtypes"] == {torch.bfloat16}
        assert result["norms"] == pytest.approx([0.05] * 20, rel=1e-3) and result["stats"].steps == 20


def test_no_collective_runs_within_an_epoch(results):
    assert len(set(results["everything"][0]["collectives"][:20])) == 1


def test_stats_reach_the_logger_beside_the_learning_rate(results):
    logged = results["everything"][0]["logged"]
    assert logged["sparsewire/density"] == pytest.approx([0.02] * 4, rel=0.3)
    assert logged["sparsewire/bytes_sent"][-1] <= results["everything"][0]["stats"].bytes_sent
    assert [name for name in logged if name.startswith("lr")] == ["lr-AdamW"]
    assert logged["lr-AdamW"][::2] == pytest.approx([0.01 * 0.95**step for step in (4, 9, 14, 19)])


def test_lightning_is_the_plain_loop_bit_for_bit(results):
    for result in results["like_plain_loop"]:
        assert result["lightning"] == result["plain"] and result["saved"] == result["plain"][0]


def test_all_resume_from_the_checkpoint_of_rank_0(results):
    (whole, first), (_, second) = results["resumed"]
    assert first["weights"] == second["weights"] and (whole["steps"], first["steps"]) == (40, 20)
    assert first["optimizer"] == second["optimizer"] == whole["optimizer"]
    assert first["loss"] == pytest.approx(whole["loss"], abs=0.1)


def test_steps_that_the_scaler_leaves_out_on_one_rank_stall_nobody(results):
    first, second = results["scaled"]
    assert first["weights"] == second["weights"] and first["loss"] < 1 and first["dtypes"] == {torch.float16}
    assert [(result["stats"].steps, result["stats"].skipped_steps) for result in (first, second)] == [(20, 0), (20, 2)]
    assert second["norms"] == pytest.approx([0.05] * 18, rel=1e-3)


def test_manual_optimization_with_two_optimizers(results):
    first, second = results["manual"]
    assert first["weights"] == second["weights"] and first["metrics"]["held_out"] < 1
    assert [(stats.steps, stats.repairs) for stats in first["stats"]] == [(20, 0)] * 2
    assert {"sparsewire/density", "sparsewire1/density"} <= set(first["metrics"])
    assert "would not be shared" in first["raw"]


def test_validate_broadcasts_only_replicas_that_differ(results):
    (same, few), (repaired, more) = results["validated"][1]
    assert same == repaired and few < more


def test_sigterm_on_one_rank_ends_both_with_a_checkpoint(results):
    (first, step), (second, _) = results["terminated"]
    assert first.startswith("PeerLost") and second.startswith("SIGTERMException")
    assert 5 <= step <= 8


@pytest.mark.parametrize("options", [{"density": 0.01}, {"find_unused_parameters": True}, {"sharing": {"dense": 1}}])
def test_options_that_would_be_ignored_are_refused(options):
    with pytest.raises(TypeError, match="has no option"):
        L.Trainer(strategy=SharedStrategy(**options))
