"""Advice for stalls. Each job runs as written, and then with the advice followed."""

import pytest

from support import PRELUDE

WORKER = """
import threading, types
shared = types.SimpleNamespace(lock=threading.{kind}())
holding, done = threading.Event(), threading.Event()
def hold():
    with shared.lock:
        holding.set()
        done.wait()
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        {take}
        return x
if rank == 1:
    (thread := threading.Thread(target=hold, daemon=True)).start()
    holding.wait()
    if FOLLOWED:
        done.set()
        thread.join()
for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
    dist.all_reduce(batch)
"""
STALLS = {
    "with a lock": ("lock in a forked process", WORKER.format(kind="Lock", take="with shared.lock: pass")),
    "acquire": (
        "lock in a forked process",
        WORKER.format(kind="RLock", take="shared.lock.acquire(); shared.lock.release()"),
    ),
    "get": ("an empty queue", """
import multiprocessing
items = multiprocessing.Queue()
for item in range(2 if FOLLOWED else 2 - rank):
    items.put(item)
for _ in range(2):
    items.get()
    dist.barrier()
"""),
    "put": ("a full queue", """
import queue, threading
items = queue.Queue(1)
threading.Thread(target=lambda: [items.get() for _ in range(3 if FOLLOWED or rank else 1)]).start()
for item in range(3):
    items.put(item)
dist.barrier()
"""),
}  # fmt: skip
UNEXPLAINED = {
    "a lock in the rank itself": "import threading\nlock = threading.Lock()\nif rank:\n    with lock, lock: pass",
    "another wait in a worker": WORKER.format(kind="Lock", take="rank and threading.Event().wait()"),
    "a future": "import concurrent.futures\nif rank:\n    concurrent.futures.Future().result()",
}


@pytest.mark.slow
@pytest.mark.parametrize(("words", "body"), STALLS.values(), ids=STALLS)
def test_a_stall_is_told_what_it_waits_for(run_job, words, body):
    verdict = run_job(body, prelude=PRELUDE + "FOLLOWED = False\n", stall=2)
    assert words in verdict.fix, verdict.report
    assert run_job(body, prelude=PRELUDE + "FOLLOWED = True\n").outcome == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("body", UNEXPLAINED.values(), ids=UNEXPLAINED)
def test_other_stalls_get_no_such_advice(run_job, body):
    verdict = run_job(f"{body}\ndist.barrier()", prelude=PRELUDE + "FOLLOWED = False\n", stall=2)
    assert verdict.fix.startswith("see what that line waits for."), verdict.report


@pytest.mark.slow
@pytest.mark.parametrize(("waited_for", "function"), [("process", "in_process"), ("thread", "in_thread")])
def test_of_a_stuck_thread_and_a_stuck_child_the_one_that_is_waited_for_is_blamed(
    run_job, waited_for, function
):
    body = f"""
        import multiprocessing, threading
        def in_process():
            threading.Event().wait()
        def in_thread():
            threading.Event().wait()
        if rank == 1:
            (process := multiprocessing.get_context("fork").Process(target=in_process)).start()
            (thread := threading.Thread(target=in_thread)).start()
            {waited_for}.join()
        dist.barrier()
    """
    verdict = run_job(body, stall=2)
    assert verdict.sites[0].function == function, verdict.report
