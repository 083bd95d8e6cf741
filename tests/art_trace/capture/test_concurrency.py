import asyncio
import contextvars
import multiprocessing
import os
import queue
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

import art_trace as art
from tests.art_trace.capture.agents import ROOT, ask, bytes_on_disk, questions, run_script, shout


def test_a_shared_thread_pool_serves_each_trajectory_and_none(provider, store):
    with ThreadPoolExecutor(2) as pool, ThreadPool(1) as old_style:

        @art.trajectory
        def agent(name):
            list(pool.map(ask, [provider.url] * 3, [name] * 3))
            old_style.apply(ask, (provider.url, name))

        with ThreadPoolExecutor(4) as callers:
            list(callers.map(agent, "abcd"))
        pool.submit(ask, provider.url, "nobody's").result()
    stored = {t.input["name"]: questions(t) for t in store.trajectories()}
    assert stored == {name: [name] * 4 for name in "abcd"}


def test_only_the_trajectory_travels_to_an_executor(provider, store):
    theirs = contextvars.ContextVar("theirs", default="unset")

    @art.trajectory
    async def agent():
        theirs.set("set")
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(None, ask, provider.url, "pooled")
        with art.untraced():
            await loop.run_in_executor(None, ask, provider.url, "hidden")
        return await loop.run_in_executor(None, theirs.get)

    assert asyncio.run(agent()) == "unset"
    assert questions(store.trajectories()[0]) == ["pooled"]


def test_a_bare_thread_belongs_to_a_trajectory_until_that_ends(provider, store):
    jobs = queue.Queue()

    class Worker(threading.Thread):
        def run(self):
            for job in iter(jobs.get, None):
                job()
                jobs.task_done()

    worker = Worker(daemon=True)
    with art.trajectory("first"):
        worker.start()
        jobs.put(lambda: ask(provider.url, "during"))
        jobs.join()
    jobs.put(lambda: ask(provider.url, "after"))
    jobs.put(lambda: art.trajectory(ask)(provider.url, "its own"))
    jobs.put(None)
    worker.join()
    assert [questions(t) for t in store.trajectories()] == [["during"], ["its own"]]


def test_a_thread_started_by_an_unsampled_trajectory_records_later_ones(store):
    art.configure(sample=0)
    over = threading.Event()
    with art.trajectory():
        thread = threading.Thread(target=lambda: over.wait() and art.trajectory(shout)("later"))
        thread.start()
    art.configure(sample=1)
    over.set()
    thread.join()
    assert [t.output for t in store.trajectories()] == ["LATER"]


def test_a_coroutine_collected_elsewhere_leaves_that_trajectory_alone(provider, store):
    @art.trajectory
    async def abandoned():
        with art.untraced():
            await asyncio.sleep(0)

    coroutine = abandoned()
    contextvars.Context().run(coroutine.send, None)
    with art.trajectory():
        del coroutine
        ask(provider.url)
    assert [(t.status, questions(t)) for t in store.trajectories()] == [("ok", []), ("ok", ["hi"])]


def test_a_task_left_running_still_adds_to_its_trajectory(provider, store):
    async def later():
        ask(provider.url, "late")
        art.metric("late", 1)

    @art.trajectory
    async def agent():
        return asyncio.create_task(later())

    async def main():
        await (await agent())

    asyncio.run(main())
    [t] = store.trajectories()
    assert (t.status, questions(t), t.metrics) == ("ok", ["late"], {"late": 1})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_record_into_the_trajectory(method, provider, tmp_path, warned):
    art.configure(store=tmp_path / "chosen", redact=shout)
    context = multiprocessing.get_context(method)
    with art.trajectory():
        child = context.Process(target=ask, args=(provider.url, "process"))
        child.start()
        child.join()
        executor, pool = ProcessPoolExecutor(1, context), context.Pool(1)
        executor.submit(ask, provider.url, "executor").result()
    with executor, pool:
        with art.trajectory():
            pool.starmap(ask, [(provider.url, "pool")])
            executor.submit(ask, provider.url, "again").result()
            executor.submit(art.reward, 3).result()
        pool.apply(ask, (provider.url, "nobody's"))
        executor.submit(ask, provider.url, "nobody's").result()
    stored = [
        (t.status, t.reward, questions(t)) for t in art.Store(tmp_path / "chosen").trajectories()
    ]
    assert stored == [("ok", None, ["PROCESS", "EXECUTOR"]), ("ok", 3, ["POOL", "AGAIN"])]
    assert warned() == []


def test_a_forked_child_that_leaves_the_block_does_not_end_the_trajectory(provider, store):
    parent = os.getpid()
    try:
        with art.trajectory():
            if (child := os.fork()) == 0:
                ask(provider.url, "child")
                raise SystemExit
            os.waitpid(child, 0)
            assert store.trajectories()[0].status == "running"
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert [(t.status, questions(t)) for t in store.trajectories()] == [("ok", ["child"])]


def test_text_is_withheld_when_redact_cannot_reach_a_spawned_child(provider, store):
    art.configure(redact=lambda text: "hidden")
    with art.trajectory():
        child = multiprocessing.get_context("spawn").Process(target=ask, args=(provider.url, "pii"))
        child.start()
        child.join()
    assert child.exitcode == 0
    assert b"pii" not in bytes_on_disk(store)
    assert questions(store.trajectories()[0]) == ["[redaction failed]"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_main_script_with_its_own_redact_and_path(method, provider, store, tmp_path):
    source = """
        import multiprocessing, os, sys
        sys.path.insert(0, os.environ["CHECKOUT"])
        import art_trace as art
        from tests.art_trace.capture.agents import ask

        def redact(text):
            return text.replace("private", "-")

        @art.trajectory
        def inner(url):
            ask(url, "a private matter")

        if __name__ == "__main__":
            art.configure(redact=redact)
            with art.trajectory():
                context = multiprocessing.get_context(sys.argv[2])
                child = context.Process(target=inner, args=sys.argv[1:2])
                child.start()
                child.join()
    """
    env = {"PYTHONPATH": "", "CHECKOUT": str(ROOT)}
    assert run_script(tmp_path, source, provider.url, method, env=env).stderr == ""
    assert [questions(t) for t in store.trajectories()] == [["a - matter"]]
