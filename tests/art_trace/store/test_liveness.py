"""A trajectory is running for just as long as the process that opened it."""

import os
import shutil

from art_trace.store import Store
from art_trace.store.fold import DIED
from tests.art_trace.store.support import column, run, running, save


def statuses(store):
    return {trajectory.id: trajectory.status for trajectory in store.trajectories()}


def test_it_runs_until_its_process_is_killed(store):
    code = "journal.append(Trajectory(id='open'), Trajectory(id='done', status='ok'))"
    with running(store, code):
        for _ in range(2):
            assert statuses(store) == {"open": "running", "done": "ok"}
    assert statuses(store) == {"open": "error", "done": "ok"}
    assert column(store, "SELECT error FROM trajectories WHERE id = 'open'") == [DIED]
    assert not list((store.path / "writers").iterdir())


def test_an_end_that_arrives_after_all_still_counts(store):
    run(store, "journal.append(Trajectory(id='t'))")
    assert statuses(store) == {"t": "error"}
    save(store, "t")
    assert [(t.status, t.error) for t in store.trajectories()] == [("ok", None)]


def test_a_reused_process_id_keeps_nothing_alive(store):
    run(store, f"os.getpid = lambda: {os.getpid()}; journal._start(); journal.append(Trajectory())")
    mine = save(store, "mine", status="running")
    assert [t.id for t in store.trajectories("status = 'running'")] == [mine.id]
    assert column(store, "SELECT count(*) FROM trajectories WHERE status = 'error'") == [1]


def test_a_forked_child_does_not_keep_its_parents_trajectory_alive(store):
    code = """
        journal.append(Trajectory(id="parent"))
        if os.fork():
            time.sleep(600)
        journal.append(Trajectory(id="child"))
    """
    with running(store, code) as parent:
        assert statuses(store) == {"parent": "running", "child": "running"}
        parent.kill()
        parent.wait()
        assert statuses(store) == {"parent": "error", "child": "running"}


def test_a_child_that_exits_does_not_end_its_parents_trajectory(store):
    code = """
        journal.append(Trajectory(id="parent"))
        if not (child := os.fork()):
            journal.append(Trajectory(id="parent", metrics={"n": 1}), Trajectory(id="child"))
            os._exit(0)
        os.waitpid(child, 0)
    """
    with running(store, code):
        assert statuses(store) == {"parent": "running", "child": "error"}


def test_nothing_runs_in_a_copy_of_the_store(store, tmp_path):
    save(store, "t", status="running")
    copy = Store(shutil.copytree(store.path, tmp_path / "copy"))
    assert (statuses(store), statuses(copy)) == ({"t": "running"}, {"t": "error"})
