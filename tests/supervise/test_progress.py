"""What counts as progress in a rank that its peer waits for."""

import pytest

from support import PRELUDE, assert_names_the_marked_line

IMPORTS = "import concurrent.futures, logging, multiprocessing, queue, socket, subprocess, threading\n"
STUCK = "if rank == 1:\n    queue.Queue().get()  # here\ndist.barrier()\n"
slow = pytest.mark.slow


def in_a_thread(loop):
    return f"def beside():\n    {loop}\nthreading.Thread(target=beside, daemon=True).start()\n{STUCK}"


def case(name, body, *marks):
    return pytest.param(IMPORTS + body, id=name, marks=marks)


STANDING_STILL = [
    case("heartbeat", in_a_thread("while True: print('alive', flush=True); time.sleep(0.1)")),
    case("logger on an event", in_a_thread(
        "while not threading.Event().wait(0.1): logging.warning('memory: 1 GB')"
    ), slow),
    case("store poller", "store = dist.distributed_c10d._get_default_store()\n" + in_a_thread(
        "while not store.check(['stop']): time.sleep(0.05)"
    ), slow),
    case("monitor that runs a program", in_a_thread(
        "while True: subprocess.run(['date']); time.sleep(0.3)"
    ), slow),
    case("heartbeat of collectives", "side = dist.new_group()\n" + in_a_thread(
        "while True: dist.all_reduce(torch.ones(1), group=side); time.sleep(0.1)"
    ), slow),
    case("heartbeat in a child", """
def beat():
    while True:
        print("alive", flush=True)
        time.sleep(0.1)
multiprocessing.get_context("fork").Process(target=beat, daemon=True).start()
""" + STUCK, slow),
    case("loop that sleeps and prints", """
while rank == 1 and not os.path.exists("ready"):
    print("waiting for the data", flush=True); time.sleep(0.2)  # here
dist.barrier()
"""),
    case("retries in a helper", """
def back_off():
    logging.warning("trying again"); time.sleep(0.2)  # here
while rank == 1:
    try:
        open("checkpoint")
        break
    except OSError:
        back_off()
dist.barrier()
""", slow),
]  # fmt: skip

WORK = """
def compute():
    end = time.monotonic() + 3
    while time.monotonic() < end:
        sum(range(1000))
def download():
    with open("data", "wb", buffering=0) as file:
        while file.tell() < 30 << 16:
            file.write(bytes(1 << 16))
            time.sleep(0.1)
"""
GETTING_SOMEWHERE = [
    case("thread that it joins", "concurrent.futures.ThreadPoolExecutor().submit(compute).result()"),
    case("loop that sleeps between chunks of data", "download()", slow),
    case("thread that it polls", "t = threading.Thread(target=download); t.start()\n"
         "    while t.is_alive(): time.sleep(0.1)", slow),
    case("pool of processes", "multiprocessing.get_context('fork').Pool(1).apply(compute)", slow),
    case("program that prints", "subprocess.run('for n in $(seq 15); do echo $n; sleep 0.2; done', shell=True)", slow),
]  # fmt: skip


@pytest.mark.parametrize("body", STANDING_STILL)
def test_a_stuck_rank_is_found_in_spite_of_a(run_job, body):
    verdict = run_job(body, stall=1.5, timeout=30)
    assert (verdict.outcome, verdict.culprit_ranks) == ("hang", [1]), verdict.report
    assert_names_the_marked_line(verdict)


@pytest.mark.parametrize("work", GETTING_SOMEWHERE)
def test_a_rank_outlasts_the_stall_limit_by_the_work_of_a(run_job, work):
    body = f"if rank == 1:\n    {work.removeprefix(IMPORTS)}\ndist.barrier()\n"
    verdict = run_job(body, prelude=PRELUDE + IMPORTS + WORK, stall=2)
    assert verdict.outcome == "pass", verdict.report
