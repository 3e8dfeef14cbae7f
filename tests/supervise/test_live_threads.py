"""A cycle of waits is a proof only if no other thread can end it."""

import pytest

from support import assert_names_the_marked_line

PRELUDE = """\
import asyncio, concurrent.futures, logging.handlers, queue, socket, subprocess, threading, time, _thread
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(4)
def answer(*_):
    dist.send(x, 1 - rank)
"""

# Each sends a second after both main threads have begun to receive, which is long after a proof would count.
HELPERS = {
    "thread pool": """
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(lambda: (time.sleep(1), answer()))
""",
    "task queued behind another": """
pool = concurrent.futures.ThreadPoolExecutor(1)
pool.submit(time.sleep, 1)
pool.submit(answer)
""",
    "done callback": "concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 1).add_done_callback(answer)\n",
    "timer with a library's function": "threading.Timer(1, dist.send, (x, 1 - rank)).start()\n",
    "bare thread": "_thread.start_new_thread(lambda: (time.sleep(1), answer()), ())\n",
    "event loop": """
loop = asyncio.new_event_loop()
loop.call_later(1, lambda: (answer(), loop.stop()))
threading.Thread(target=loop.run_forever).start()
""",
    "callback of a torch future": """
future = torch.futures.Future()
future.then(answer)
threading.Timer(1, future.set_result, (None,)).start()
""",
    "worker that another thread wakes": """
tasks = queue.Queue()
threading.Thread(target=lambda: tasks.get()()).start()
threading.Timer(1, tasks.put, (answer,)).start()
""",
    "thread that waits for a program": """
class Uploader(threading.Thread):
    def run(self):
        subprocess.run(["sleep", "1"])
        self.finish()
    def finish(self):
        answer()
Uploader().start()
""",
}

BYSTANDERS = {
    "server that waits for a connection": """
server = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=server.accept, daemon=True).start()
""",
    "heartbeat": """
def beat():
    while True:
        print("alive", flush=True)
        time.sleep(0.1)
threading.Thread(target=beat, daemon=True).start()
""",
    "progress bar": "import tqdm\nbar = tqdm.tqdm(total=9)\n",
    "log writer": "logging.handlers.QueueListener(queue.Queue(), logging.StreamHandler()).start()\n",
    "pool that has done its collectives": """
pool = concurrent.futures.ThreadPoolExecutor()
pool.submit(dist.barrier).result()
""",
    "loader with workers": """
batches = iter(torch.utils.data.DataLoader(torch.ones(99, 4), num_workers=1, multiprocessing_context="fork"))
next(batches)
""",
}


@pytest.mark.parametrize("helper", HELPERS.values(), ids=HELPERS)
def test_a_cycle_is_left_to_be_ended_by_a(run_job, helper):
    verdict = run_job(f"{helper}dist.recv(x.clone(), 1 - rank)\ndist.barrier()\n", prelude=PRELUDE)
    assert verdict.outcome == "pass", verdict.report


def test_a_cycle_is_left_to_be_ended_by_the_callback_of_a_collective(run_job):
    body = """
        side = dist.new_group()
        work = dist.all_reduce(x.clone(), group=side, async_op=True)
        future = work.get_future().then(lambda _: (time.sleep(1), answer()))
        dist.recv(x.clone(), 1 - rank)
        future.wait()
        dist.barrier()
    """
    verdict = run_job(body, prelude=PRELUDE)
    assert verdict.outcome == "pass", verdict.report


@pytest.mark.parametrize("bystander", BYSTANDERS.values(), ids=BYSTANDERS)
def test_a_cycle_is_proven_beside_a(run_job, bystander):
    verdict = run_job(f"{bystander}dist.recv(x, 1 - rank)  # here\n", prelude=PRELUDE, stall=3600, timeout=30)
    assert (verdict.outcome, verdict.certain) == ("hang", True), verdict.report
    assert_names_the_marked_line(verdict)
