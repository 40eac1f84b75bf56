import asyncio

import pytest
from structlog.testing import capture_logs

from coldaisle.config.errors import RunError
from coldaisle.daemon.state import Saver, State
from coldaisle.models.commands import Job, Limit
from coldaisle.web.standing import Hold, Standing

STANDING = Standing(
    Hold(5.0, "ana", "a leak"),
    ("zones.a.leak",),
    (Limit("budgets.row", 5000.0),),
    (Job("train", 8, 100.0, 60.0),),
)


async def test_a_failed_save_is_retried_with_no_change_and_logged_once(tmp_path, monkeypatch):
    monkeypatch.setattr("coldaisle.daemon.state._RETRY_S", 0.01)
    tries = asyncio.Queue()

    def current():
        tries.put_nowait(None)
        return STANDING, None

    with State(tmp_path) as state, capture_logs() as lines:
        obstacle = tmp_path / "gateway.json.draft"
        obstacle.unlink()
        obstacle.symlink_to(tmp_path / "missing" / "draft")
        saver = Saver(state, current)
        running = asyncio.create_task(saver.run())
        assert await saver.save()
        async with asyncio.timeout(60):
            for _ in range(4):
                await tries.get()
            obstacle.unlink()
            while len(lines) < 2:  # noqa: ASYNC110 - a log has nothing to await.
                await asyncio.sleep(0.01)
        running.cancel()
    assert [line["event"] for line in lines] == ["state_not_saved", "state_not_saved_ended"]
    with State(tmp_path) as state:
        assert state.standing == STANDING


@pytest.mark.parametrize("change", [{"version": 2}, {"hold": "yes"}])
def test_a_hold_that_cannot_be_read_is_not_taken_for_none(tmp_path, change):
    with State(tmp_path) as state:
        state.memory.put("standing", STANDING.to_entry() | change)
        with pytest.raises(RunError, match="cannot be read"):
            _ = state.standing
