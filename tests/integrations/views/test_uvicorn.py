from contextlib import closing

from lab import wait_until
from tests.integrations.views.sale import UnderARealServer
from tests.support.locks import is_free, until_free


class TestUnderUvicorn(UnderARealServer):
    server = "uvicorn"

    def test_a_cancelled_view_holds_the_lock_until_its_sync_work_ends(self, shop, tmp_path):
        note = tmp_path / "finish"
        with closing(shop.connect(f"slow?note={note}")):
            wait_until(note.with_suffix(".began").exists, "the work to begin", 30)
        wait_until(note.with_suffix(".cancelled").exists, "the view to be cancelled", 30)
        assert not any(is_free("export") for _ in range(10))
        note.touch()
        until_free("export", timeout=8)
