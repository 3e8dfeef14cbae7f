import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangproof.cli import main
from hangproof.model.upgrades import Result
from hangproof.upgrades.bisection import search
from support import command, report_in


@pytest.mark.slow
def test_the_release_that_brings_a_hang_in_is_named(project):
    done = command("bisect", "toyloop", "1.0", "latest", "-n", "2", "--out", "out", "train.py", cwd=project)
    assert done.returncode == 0, done.stderr
    report = report_in(project / "out")
    assert (report["first_changed"], report["last_unchanged"]) == ("2.0", "1.1")
    assert report["stepped_over"] == ["1.2", "1.3"]
    assert (report["outcome"], report["culprit_ranks"]) == ("hang", [0])
    printed = done.stdout
    assert "toyloop 2.0 is the first release that differs" in printed and "HANG (certain)" in printed
    assert "1.2 (cannot install) and 1.3 (cannot import)" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ends", "passes_on", "status", "named"),
    [("1.0 2.0", "1.1 2.0", 0, "1.1"), ("2.0 1.0", "1.0", 0, "1.0"), ("1.0 1.1", "", 1, None)],
    ids=["a fix", "backwards", "no difference"],
)
def test_a_suite_is_bisected_either_way(project, ends, passes_on, status, named):
    (project / "test_it.py").write_text(
        f"import toyloop\ndef test_it(): assert toyloop.__version__ in {passes_on!r}"
    )
    assert main(["bisect", "--out=out", "toyloop", *ends.split(), "--", "pytest", "-q"]) == status
    assert report_in(project / "out")["first_changed"] == named


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("toyloop 1.0 2.0", "name a package, two releases and a job"),
        ("toyloop 1.0 train.py", "name a package, two releases and a job"),
        ("toyloop 1.0 1.0.0 train.py", "both ends are toyloop 1.0"),
        ("toyloop 1.0 new train.py", "'new' is not a release"),
        ("toyloop 1.0 2.0 --with needy==1,2 train.py", "at one release"),
        ("toyloop 1.3 2.0 train.py", "toyloop 1.3 is no use as an end: cannot import"),
        ("nonesuch 1 latest train.py", "cannot find the latest nonesuch"),
    ],
)
def test_bad_input(project, capsys, args, message):
    assert main(["bisect", *args.split()]) == 2
    assert message in capsys.readouterr().err


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.sets(st.integers(1, 78), max_size=12),
    st.permutations(["pass", "hang", "crash"]),
)
def test_the_boundary_is_found_around_any_gaps(same, changed, gaps, outcomes):
    truth = [outcomes[0]] * same + [outcomes[1]] * changed
    gaps = {index for index in gaps if index < len(truth) - 1}
    tried = set()

    def result_on(release):
        tried.add(index := int(release))
        return Result(["unavailable", outcomes[2]][index % 2] if index in gaps else truth[index])

    found = search([str(index) for index in range(len(truth))], result_on)
    answered = set(range(len(truth))) - gaps
    assert int(found.last_same) == max(index for index in answered if index < same)
    assert int(found.first_changed) == min(index for index in answered if index >= same)
    assert (
        set(map(int, found.stepped_over))
        == set(range(int(found.last_same) + 1, int(found.first_changed)))
        <= tried
    )
    assert len(tried - gaps) <= 2 + math.ceil(math.log2(len(truth)))
