"""Checkpoints with seeded random damage load or are refused, within a cap on memory and time."""

from support import output_of, start_python

CASES_PER_PROBLEM = 25


def test_damaged_checkpoints(request, tmp_path):
    count = CASES_PER_PROBLEM * request.config.getoption("problems")
    code = f"""
        import sys
        sys.path.insert(0, {str(request.config.rootpath / "tests")!r})
        from support.damage import try_damaged
        print(*try_damaged({str(tmp_path)!r}, range({count})))
    """
    process = start_python(code, JAX_PLATFORMS="cpu", MALLOC_ARENA_MAX=1)
    loaded, refused = map(int, output_of(process, timeout=300 + count).split())
    assert loaded + refused == count and min(loaded, refused) > count / 20
