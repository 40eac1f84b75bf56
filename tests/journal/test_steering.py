"""Steering and operators' limits, through the journal's export and replay."""

import numpy as np
import polars as pl

from coldaisle.journal.export import export_table
from coldaisle.journal.replay import replay_journal
from coldaisle.models.commands import Limit, Orders
from coldaisle.safety.verdict import Verdict
from tests.journal.test_replay import assert_repeats, rewrite
from tests.support.journals import SITE, Run, inputs


def test_the_steering_table_holds_readings_proposals_and_verdicts(tmp_path):
    with Run(tmp_path) as run:
        run.advance(10)
    assert export_table(run.path, "steering", tmp_path / "a.parquet") == 20
    last, decision = pl.read_parquet(tmp_path / "a.parquet").tail(2), run.decisions[-1]
    np.testing.assert_array_equal(last["sessions"], inputs()[9][0].steering.sessions)
    np.testing.assert_array_equal(last["approved_weight"], decision.approved.steering.weight)
    verdicts = [Verdict(code).name.lower() for code in decision.approved.steering.verdict]
    assert last["verdict"].to_list() == verdicts
    assert last["quality", "steer_why"].row(0) == ("good", "even")


def test_a_journal_from_before_steering_exports_empty_cells(tmp_path):
    def forget(step):
        for part in "snapshot", "proposal", "approved":
            del step[part]["steering"]
        del step["steering_quality"]

    with Run(tmp_path) as run:
        run.advance(2)
    rewrite(run.path, "step", forget)
    export_table(run.path, "steering", tmp_path / "a.csv")
    table = pl.read_csv(tmp_path / "a.csv")
    assert table["weight", "approved_weight", "quality"].rows() == [(None, None, "missing")] * 4


def test_replay_repeats_a_limit_and_notices_a_changed_router(tmp_path):
    def override(step):
        step["snapshot"]["steering"]["holder"] = np.full(2, 2, np.uint8)

    limit = Limit(f"budgets.{next(iter(SITE.budgets))}", 1000.0)
    with Run(tmp_path) as run:
        for i, (snapshot, plan) in enumerate(inputs()[:30]):
            run.journal.step(run.loop, snapshot, plan, Orders(limits=(limit,) * (i == 3)))
            run.settle()
    for since_s in 0, 44:
        replayed = list(replay_journal(run.path, since_s))
        assert_repeats(replayed)
        assert (replayed[-1].decision.approved.cap_w[:8] == 200).all()
    rewrite(run.path, "step", override)
    assert "approved.steering.verdict" in next(replay_journal(run.path)).differences
