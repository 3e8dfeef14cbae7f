"""`faults=` of the `ranks` marker. tests/faults has each kind."""


def test_faults_fire_and_are_checked(warm_pytester):
    warm_pytester.makepyfile("""
        import pytest, torch, torch.distributed as dist
        @pytest.mark.ranks(2, faults=["kill:rank=1,op=barrier"], expect="killed")
        def test_expected():
            dist.barrier()
        @pytest.mark.ranks(2, faults=["kill:rank=1,op=send"])
        def test_never_fires():
            dist.barrier()
        @pytest.mark.ranks(2, faults=["kil"])
        def test_misspelt():
            pass
    """)
    result = warm_pytester.runpytest()
    result.assert_outcomes(passed=1, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*did you mean 'kill'*", "INCONCLUSIVE*never fired*"])
