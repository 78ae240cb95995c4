"""Sharded programs across processes: the persistent cache, export and `jax.distributed`."""

import functools
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from support import assert_rows_close, output_of, recipe_product, start_python, uneven
from support.meshes import place

import mircuda_jax as mx

TESTS = Path(__file__).parents[1]

PRELUDE = f"""
    import functools, json, os, pathlib, sys
    sys.path.insert(0, {str(TESTS)!r})
    import jax, numpy as np
    from jax import P
"""
# After a distributed process has started, since `support` looks for devices.
IMPORTS = """
    import mircuda_jax as mx
    from support.meshes import *
    from support import *
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(8, 256), (256, 16)])
"""
ON_CPU = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}


def test_the_persistent_cache_and_an_export_serve_a_second_process(tmp_path):
    """The two Auto programs differ only in what their callbacks would do."""
    code = """
    folder, is_second = pathlib.Path(os.environ["FOLDER"]), os.environ["RUN"] == "1"
    hits = []
    jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))

    def is_served(kind, power_of_two):
        mesh, recipe = cpu_mesh(kind, k=2), mx.Recipe(power_of_two_scales=power_of_two)
        keywords = giving(mesh, jax.NamedSharding(mesh, P()))
        product = jax.jit(functools.partial(mx.dot, recipe=recipe, **keywords))
        pair = place(mesh, (x, w), (P(None, "k"), P("k")))
        hits.clear()
        y, served = product(*pair), any(hits)
        if kind == EXPLICIT:
            file = folder / "exported"
            if is_second:
                y = y, jax.export.deserialize(bytearray(file.read_bytes())).call(*pair)
            else:
                how = {"platforms": ("cpu", "cuda"), "disabled_checks": mx.export_checks()}
                file.write_bytes(jax.export.export(product, **how)(*pair).serialize())
        a, b = rounded(x, (1, 128), E4M3, power_of_two), rounded(w, (128, 128), E4M3, power_of_two)
        jax.tree.map(lambda y: assert_close_in_f32(y, a @ b), y)
        return served

    served = [is_served(EXPLICIT, False)]
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    served += [is_served(AUTO, False), is_second and is_served(AUTO, True)]
    print(json.dumps(served))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": -1,
        "FOLDER": tmp_path,
        **ON_CPU,
    }
    first, second = (
        json.loads(output_of(start_python(PRELUDE + IMPORTS + code, RUN=i, **settings)))
        for i in range(2)
    )
    assert (first, second) == ([False] * 3, [True, True, False])


def test_two_distributed_processes():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    start = f"""
    jax.distributed.initialize(
        {address!r}, 2, int(os.environ["RANK"]), cluster_detection_method="deactivate",
        coordinator_bind_address={address!r}, initialization_timeout=200,
    )
    """
    code = """
    for kind, recipe in (AUTO, "fp8"), (EXPLICIT, None):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("k", "n"), (kind, kind))
        weight = mx.QuantizedArray(*numpy_quantize(w, (128, 128)), (128, 128), F32) if recipe else w
        pair = place(mesh, (x, weight), (P(None, "k"), P("k", "n")))
        everywhere = jax.NamedSharding(mesh, P())
        product = functools.partial(mx.dot, **giving(mesh, everywhere))
        y = jax.jit(product, out_shardings=everywhere)(*pair)
        assert_close_in_f32(y, recipe_product(x, w, recipe) if recipe else f64(x) @ f64(w))
    print(jax.process_count(), jax.device_count())
    """
    processes = [
        start_python(PRELUDE + start + IMPORTS + code, RANK=rank, JAX_NUM_CPU_DEVICES=2, **ON_CPU)
        for rank in range(2)
    ]
    try:
        assert [output_of(process).splitlines()[-1] for process in processes] == ["2 4"] * 2
    finally:
        for process in processes:
            process.kill()


def test_each_device_and_thread_gets_the_same_answer(rng):
    """On several GPUs if there are any, where each loads the kernels for itself."""
    devices = (jax.devices() if jax.device_count() > 1 else jax.devices("cpu"))[:2]
    x, w = jax.device_get((uneven(rng, 256, 128), uneven(rng, 128, 128)))
    mesh, rows = jax.sharding.Mesh(devices, "rows"), jax.P("rows")
    product = jax.jit(functools.partial(mx.dot, recipe="fp8"))
    mapped = jax.jit(jax.shard_map(product, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows))
    calls = [(product, jax.device_put((x, w), device)) for device in devices]
    calls += [(f, place(mesh, (x, w), (rows, jax.P()))) for f in (product, mapped)]
    with ThreadPoolExecutor(len(calls)) as threads:
        for y in threads.map(lambda call: call[0](*call[1]), calls):
            assert_rows_close(y, recipe_product(x, w, "fp8"))
