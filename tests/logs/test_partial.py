"""A rank is never blamed for being absent from a log that is cut, folded, or of one node."""

import itertools

import pytest

from logs.messages import STEPS, abort, explain, prefixed, timeout, timeouts, torchrun, waited

ENDED = torchrun([-15, -6, -15, -15])
ALL = [*STEPS, *timeouts(range(4), "2.5"), *abort(1), *ENDED]
PARTIAL = {
    "tail": ALL[4:],
    "head": ["world_size=4", *ALL[:8]],
    "head, after aborts": [
        "world_size=4",
        *(x for r in range(3) for x in timeout(r, "2.1") + abort(r, "2.1")),
    ],
    "dots": [*ALL[:4], "...", *ALL[6:]],
    "said to be truncated": [*ALL[:2], "[... 2 lines truncated ...]", *ALL[4:]],
    "snipped": [*ALL[:6], "<snip>", *ALL[8:]],
    "grep": ["$ grep -v rank0 job.log", *ALL[:2], *ALL[4:]],
    "the first line of one rank": [*ALL[:2], *ALL[3:6], *ALL[8:]],
    "the lines of the rank that aborted": [*ALL[:4], *ALL[6:10], *ENDED],
    "folded by Ray": [*ALL[:7], ALL[7] + " [repeated 2x across cluster]", *ENDED],
    "folded by syslog": [*ALL[:8], "last message repeated 2 times", *ENDED],
    "node 0 of 2": ["world_size=8", *ALL],
    "node 0 of 2, with one rank silent": ["world_size=8", *ALL[:8], *ENDED],
    "node 0, by the count of nodes": ["torchrun --nnodes=2 train.py", *ALL[:8], *ENDED],
    "node 0, by a rank's greeting": ["rank 0 of 8 is up", *ALL[:8], *ENDED],
    "node 1 of 2": [*STEPS, *timeouts(range(4, 8)), *torchrun([-6, -15, -15, -15], first=4)],
    "node 0 of 2, with a rank each": ["world_size=2", *timeout(0), *torchrun([-6])],
    "node 1 of 2, with a rank each": [*STEPS, *timeout(1), *torchrun([-6], first=1)],
    "one rank shown": [*prefixed("[default0]:", [*STEPS, *timeout(0)]), *torchrun([-6, -15])],
    "three pods of four": [
        "world_size=4",
        *(f"[pod/job-{r}/main] {x}" for r in (0, 1, 3) for x in [*timeout(r), "Aborted (core dumped)"]),
    ],
    "two ranks killed before their timeouts": [*STEPS, *timeouts([0, 1]), *ENDED],
    "gloo, cut within a traceback": [*waited(0)[3:], *waited(1), *torchrun([1, 1, 1])],
    "gloo, cut at a line of source": [*waited(0)[4:], *waited(1), *torchrun([1, 1, -15])],
    "gloo, cut between tracebacks": [*waited(1), *waited(2), *torchrun([-15, 1, 1])],
    "only the launcher's report": ENDED,
    "only the launcher's report of status 1": torchrun([1, -15, -15]),
}


@pytest.mark.parametrize("lines", PARTIAL.values(), ids=PARTIAL)
def test_nobody_is_blamed_and_it_says_what_to_collect(tmp_path, lines):
    verdict = explain(tmp_path, lines)
    assert verdict.outcome in ("inconclusive", "hang")
    assert verdict.culprit_ranks == []
    assert "hangproof attach" in verdict.fix


@pytest.mark.parametrize("name", ["tail", "head", "folded by Ray", "node 0 of 2", "node 1 of 2"])
def test_the_outcome_is_left_open(tmp_path, name):
    assert explain(tmp_path, PARTIAL[name]).outcome == "inconclusive"


@pytest.mark.parametrize("release", ["1.13", "2.7"])
def test_no_stretch_of_a_log_in_which_all_ranks_wait_blames_one(tmp_path, release):
    lines = ["world_size=4", *timeouts([2, 0, 3, 1], release), *abort(1, release), *ENDED]
    for start, end in itertools.combinations(range(len(lines) + 1), 2):
        assert explain(tmp_path, lines[start:end]).culprit_ranks == [], (start, end)


def test_dots_long_before_the_failure_do_not_matter(tmp_path):
    assert explain(tmp_path, [STEPS[0], "...", STEPS[1], *timeouts([0, 1, 3]), *ENDED]).culprit_ranks == [2]


def test_the_logs_of_all_nodes_name_the_rank(tmp_path):
    nodes = {
        "node0": [*STEPS, *timeouts(range(4)), *ENDED],
        "node1": [*STEPS, *timeouts([4, 5, 6]), *torchrun([-6, -15, -15, -15], first=4, agent=800)],
    }
    assert explain(tmp_path, **nodes).culprit_ranks == [7]
    assert explain(tmp_path, [*nodes["node0"], "world_size=8", *nodes["node1"]]).culprit_ranks == [7]


def test_a_rank_is_silent_only_if_its_own_file_is_given(tmp_path):
    files = {f"rank{rank}": [*timeout(rank), *abort(rank)] for rank in (0, 1, 3)}
    assert explain(tmp_path, **files).culprit_ranks == []
    assert explain(tmp_path, **files, rank2=["saving the model"]).culprit_ranks == [2]


def test_the_logs_of_two_runs_are_refused(tmp_path):
    with pytest.raises(ValueError, match="name the logs of one run"):
        explain(tmp_path, monday=timeouts([0, 1], seq=7), tuesday=timeouts([0, 1], seq=900, op="BROADCAST"))


RESTARTS = {
    "by torchrun": [*timeouts([1, 2, 3], "2.5"), *torchrun([-15, -6, -15, -15], summary=False)],
    "by a queue": [*timeouts([1, 2, 3], seq=5), *abort(1), *torchrun([-15, -6, -15, -15], agent=300)],
    "after a crash": [
        "world_size=4",
        *waited(2, "KeyError: 3", op=None),
        *torchrun([-15, -15, 1, -15], agent=300),
    ],
}


@pytest.mark.parametrize("before", RESTARTS.values(), ids=RESTARTS)
def test_of_several_attempts_the_last_is_judged(tmp_path, before):
    verdict = explain(tmp_path, [*STEPS, *before, *STEPS, *timeouts([0, 1, 2], seq=99), *ENDED])
    assert (verdict.outcome, verdict.culprit_ranks) == ("hang", [3])
    assert "the log has 2 attempts that failed, and this is about the last" in verdict.notes


def test_a_log_without_a_launcher_is_whole_once_every_rank_that_timed_out_has_ended(tmp_path):
    lines = ["world_size=4", *timeouts(range(3), "2.1"), *abort(0, "2.1") * 3]
    assert explain(tmp_path, lines).culprit_ranks == [3]


def test_nodes_in_containers_have_the_same_process_ids(tmp_path):
    nodes = [*STEPS, *timeouts(range(4)), *ENDED], [*STEPS, *torchrun([-15, -9, -15, -15], first=4)]
    assert explain(tmp_path, node0=nodes[0], node1=nodes[1]).culprit_ranks == [5]
    stuck = [*STEPS, *timeouts([4, 5, 6]), *torchrun([-15, -6, -15, -15], first=4)]
    assert explain(tmp_path, [*nodes[0], *stuck]).culprit_ranks == [7]
