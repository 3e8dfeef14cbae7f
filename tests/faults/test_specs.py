import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangproof import UsageError
from hangproof.faults.parts import FOR_GOOD
from hangproof.model.faults import KINDS, aim, parse, parse_all


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (
            "kill:rank=1,op=all_reduce,nth=3",
            {"ranks": (1,), "point": "op=all_reduce", "nth": 3, "attempt": 1},
        ),
        ("delay: rank = 0+2, step=5, seconds=2,", {"ranks": (0, 2), "point": "step", "nth": 5, "seconds": 2}),
        ("freeze", {"ranks": (0,), "point": "collective", "nth": 1, "seconds": FOR_GOOD}),
        (
            "disk-full:rank=all,nth=2,times=all",
            {"ranks": (), "point": "checkpoint", "nth": 2, "times": FOR_GOOD},
        ),
        ("skew:metric=val/loss,by=-0.5", {"point": "metric=val/loss", "by": -0.5}),
    ],
)
def test_a_spec(spec, expected):
    fault = parse(spec)
    assert (fault._asdict() | fault.options._asdict()).items() >= expected.items()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("diskfull", "did you mean 'disk-full'"),
        ("kill:rnak=1", "did you mean 'rank'"),
        ("kill:seconds=1", "unknown key 'seconds'"),
        ("kill:op=allreduce", "did you mean 'all_reduce'"),
        ("kill:hook=on_train_epoch_ends", "did you mean 'on_train_epoch_end'"),
        ("raise:error=valueerror", "did you mean 'ValueError'"),
        ("kill:rank=one", "rank must be a number"),
        ("kill:rank=-1", "rank must be a number"),
        ("kill:rank=2", "names rank 2, but the job has 2 ranks"),
        ("kill:step=0", "counts from 1"),
        ("kill:step=1,op=barrier", "one point, but this has step and op"),
        ("kill:step=1,nth=2", "one point, but this has step and nth"),
        ("kill:step=1,step=2", "step needs one value"),
        ("delay:seconds=nan", "seconds must be a number"),
        ("delay:seconds=-1", "more than 0"),
        ("exit:code=256", "from 0 to 255"),
        ("kill:attempt=2", "needs a launcher that restarts"),
        (3, "a fault is a string"),
    ],
)
def test_a_wrong_spec(spec, message):
    with pytest.raises(UsageError, match=message):
        parse_all([spec], nproc=2)


def test_one_string_is_not_a_list():
    with pytest.raises(UsageError, match="takes a list"):
        parse_all("kill")


WORDS = st.sampled_from(
    [*KINDS, *"rank nth step op seconds times by code error all : , = + 1 0 -1 1e400".split()]
)


@given(st.lists(WORDS | st.text(max_size=3), max_size=12).map("".join))
def test_any_text_gives_a_fault_or_a_clear_error(text):
    try:
        fault = parse(text)
    except UsageError as error:
        assert str(error).startswith(f"--fault {text}: ")
    else:
        assert parse(f"{fault.kind}:{aim(fault.point, fault.nth)}")[3:5] == (fault.point, fault.nth)
