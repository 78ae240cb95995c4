"""Repetition, size and crowds, on a Hopper GPU."""

import concurrent.futures
import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_family import PROGRAMS, first_run, training
from support import BF16, alone, normal, output_of, some_recipes, start_python, training_step
from support.ragged import random_sizes, step

import mircuda_jax as mx
from mircuda_jax._cuda import runtime as _runtime

pytestmark = pytest.mark.gpu


def assert_repeats(program, first, times=1000):
    """From two threads at once."""
    same = jax.jit(lambda *pair: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, *pair))))

    def repeat(_):
        return np.all(jax.device_get([same(first, program()) for _ in range(times // 2)]))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all(pool.map(repeat, range(2)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_family_repeats_its_bits(name):
    assert {family for each in PROGRAMS.values() for family in each[0]} == set(_runtime.FAMILIES)
    assert_repeats(*first_run(name))


@some_recipes
@pytest.mark.parametrize(("m", "n"), [(16, 4096), (256, 4096), (1000, 712)])
def test_a_full_gpu_repeats_its_bits(recipe, m, n):
    function, *operands = training(recipe, m, n, 8192)
    program = functools.partial(jax.jit(function), *map(jnp.asarray, operands))
    assert_repeats(program, program())


@pytest.mark.parametrize("recipe", [None, "fp8", "fp8_rowwise"])
def test_long_sums_with_a_residual_repeat_their_bits(recipe):
    """A stage that is released before it has been read shows only at such sizes."""

    def layer(x, w, residual):
        y, pull_back = jax.vjp(lambda w: mx.linear(x, w, residual=residual, recipe=recipe), w)
        return y, pull_back(residual)

    shapes, key = ((8192, 14336), (14336, 4096), (8192, 4096)), jax.random.key(0, impl="rbg")
    program = functools.partial(jax.jit(layer), *(jax.random.normal(key, x, BF16) for x in shapes))
    first = program()
    for _ in range(6):  # few results at a time
        assert_repeats(program, first, 10)


@some_recipes
def test_uneven_groups_repeat_their_bits(rng, recipe):
    x, w = normal(rng, 4096, 1024), normal(rng, 64, 1024, 1024)
    sizes = jnp.asarray(random_sizes(rng, 4000, 64))
    program = functools.partial(step(recipe=recipe), x, w, x, sizes)
    assert_repeats(program, program())


def dense_step(m, n, k):
    shapes = (m, k), (k, n), (m, n)
    return jax.jit(training_step("fp8")), *(jnp.ones(shape, BF16) for shape in shapes)


def ragged_step(groups, rows):
    x, w = jnp.ones((groups * rows, 1024), BF16), jnp.ones((groups, 1024, 1024), BF16)
    return step(recipe="fp8"), x, w, x, jnp.full(groups, rows)


GROWING = {
    "tokens": lambda times: dense_step(8192 * times, 4096, 4096),
    "depth": lambda times: dense_step(8192, 4096, 4096 * times),
    "groups": lambda times: ragged_step(64 * times, 500),
    "rows of a group": lambda times: ragged_step(64, 500 * times),
}


@alone
@pytest.mark.parametrize("axis", GROWING)
def test_ten_times_the_size_costs_no_more_than_its_share(axis):
    def costs(function, *arguments):
        compiled = function.lower(*arguments).compile()
        times = timeit.repeat(lambda: jax.block_until_ready(compiled(*arguments)), number=1)
        return np.array([min(times), compiled.memory_analysis().temp_size_in_bytes])

    time, memory = costs(*GROWING[axis](10)) / costs(*GROWING[axis](1))
    print(f"ten times the {axis}: {time:.1f} times the time, {memory:.1f} times the memory")
    assert time < 12 and memory < 11


def start_serving(**environment):
    """A process that serves twenty batch sizes, and prints how many kernels it compiled."""
    code = """
        import jax.numpy as jnp, numpy as np
        import mircuda_jax as mx

        w = np.ones((256, 128), jnp.bfloat16)
        for m in range(1, 21):
            assert (np.asarray(mx.dot(np.ones((m, 256), jnp.bfloat16), w)) == 256).all()
        print(mx._ffi.compilation_count())
    """
    return start_python(code, **environment)


def test_cold_processes_with_a_shared_a_damaged_or_no_cache(tmp_path):
    cache, home = tmp_path / "cache", tmp_path / "home"
    home.write_text("a file, where even root cannot make a folder")
    homeless = start_serving(MIRCUDA_JAX_CACHE_DIR="", XDG_CACHE_HOME="", HOME=home)
    crowd = [start_serving(MIRCUDA_JAX_CACHE_DIR=cache, HOME=home) for _ in range(8)]
    counts = [int(output_of(process)) for process in crowd]
    entries = list(cache.iterdir())
    assert max(counts) <= len(entries) == int(output_of(homeless)) <= 3

    entries[0].write_bytes(entries[0].read_bytes()[:-100])
    assert output_of(start_serving(MIRCUDA_JAX_CACHE_DIR=cache)) == "1"
