import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    INT8,
    assert_rows_close,
    assert_same_bits,
    dequantized,
    f64,
    lower_for_cuda,
    rounded,
    spread,
    uneven,
)
from support.checkpoints import (
    CODES,
    S,
    W,
    blocks_of,
    entry,
    file_bytes,
    groups_of,
    load,
    raises,
    save,
    save_json,
    scales,
    values,
)
from support.meshes import on, shard_shape

import mircuda_jax as mx
from mircuda_jax._checkpoints.safetensors import Tensor

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
KV, UP = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight", "model.layers.0.mlp.up_proj.weight"
NORM = "model.norm.weight"


@pytest.fixture
def saved(tmp_path, rng):
    """Shards with DeepSeek-V3's 576 rows and scale in another shard, and Qwen3's bf16 scales."""
    shards = {
        FIRST: {NORM: values(rng, 512, dtype=BF16), KV: values(rng, 576, 512)},
        SECOND: {
            f"{KV}_scale_inv": scales(rng, 5, 4),
            f"{UP}_scale_inv": scales(rng, 2, 4, dtype=BF16),
            UP: values(rng, 256, 512),
        },
    }
    for shard, tensors in shards.items():
        save(tmp_path / shard, tensors)
    places = {name: shard for shard, tensors in shards.items() for name in tensors}
    save_json(tmp_path / INDEX, {"metadata": {}, "weight_map": places})
    save_json(tmp_path / "config.json", blocks_of(128, 128))
    return shards[FIRST] | shards[SECOND]


def assert_loaded(loaded, saved):
    assert set(loaded) == {NORM, KV, UP}
    assert_same_bits(loaded[NORM], saved[NORM])
    for name in KV, UP:
        assert (loaded[name].block, loaded[name].dtype) == ((128, 128), BF16)
        assert_same_bits(loaded[name].values, saved[name])
        assert_same_bits(loaded[name].scales, saved[f"{name}_scale_inv"].astype(np.float32))


def test_folder_or_index(tmp_path, saved):
    save(tmp_path / "consolidated.safetensors", saved)
    for path in tmp_path, str(tmp_path), tmp_path / INDEX:
        assert_loaded(mx.load_safetensors(path), saved)
    (tmp_path / INDEX).rename(tmp_path / f"diffusion_{INDEX}")
    assert_loaded(mx.load_safetensors(tmp_path), saved)
    (tmp_path / f"other_{INDEX}").touch()
    with raises("several indexes", f"other_{INDEX}"):
        mx.load_safetensors(tmp_path)


def test_folder_without_an_index(tmp_path, saved):
    (tmp_path / INDEX).unlink()
    (tmp_path / f"._{FIRST}").write_bytes(b"\0\5\26\7")
    assert_loaded(mx.load_safetensors(tmp_path), saved)


def test_folder_of_links(tmp_path, saved):
    files = list(tmp_path.iterdir())
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in files:
        (snapshot / file.name).symlink_to(file)
    assert_loaded(mx.load_safetensors(snapshot), saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_json_in_other_encodings(tmp_path, saved, encoding):
    for file in tmp_path / INDEX, tmp_path / "config.json":
        file.write_text(file.read_text(), encoding)
    assert_loaded(mx.load_safetensors(tmp_path), saved)


@pytest.mark.parametrize("name", [KV, UP])
def test_products_read_weights_in_place(tmp_path, saved, rng, name):
    x, q = uneven(rng, 256, 512), mx.load_safetensors(tmp_path)[name]
    w = f64(saved[name]) * spread(f64(saved[f"{name}_scale_inv"]), (128, 128), q.shape)
    assert_rows_close(mx.dot(x, q.T), rounded(x, (1, 128)) @ w.T)
    text = lower_for_cuda(lambda x, q: mx.dot(x, q.T), x, q)
    assert "@mircuda" in text
    assert not re.search(r"stablehlo\.(transpose|convert|pad).*f8E4M3FN", text)


def test_files_from_the_safetensors_package(tmp_path, rng):
    writer = pytest.importorskip("safetensors.numpy")
    tensors = {"a": scales(rng, 3, 5), "b": np.arange(3, dtype=np.int8), "c": np.ones((0, 2), F16)}
    writer.save_file(tensors, tmp_path / "a.safetensors", metadata={"format": "np"})
    jax.tree.map(assert_same_bits, mx.load_safetensors(tmp_path), tensors)


@pytest.mark.parametrize("sharded", [False, True])
def test_every_dtype_and_rank(tmp_path, rng, sharded):
    tensors = {
        f"{dtype} {shape}": np.asarray(rng.uniform(0, 9, shape)).astype(getattr(jnp, dtype))
        for dtype in CODES
        for shape in [(), (0,), (3, 0), (3, 5)]
    }
    with jax.enable_x64():
        loaded = load(tmp_path, tensors, shardings=on() if sharded else None)
    assert all(isinstance(x, jax.Array) for x in loaded.values())
    jax.tree.map(assert_same_bits, loaded, tensors)


def test_four_bit_floats_are_unpacked(tmp_path):
    (file := tmp_path / "a").write_bytes(file_bytes({"x": entry(0, 2, (2, 2), "F4")}, b"\x21\xf7"))
    assert f64(mx.load_safetensors(file)["x"]).tolist() == [[0.5, 1], [6, -6]]


def test_64_bits_are_never_cut_in_silence(tmp_path, recwarn):
    loaded = load(tmp_path, {"ids": np.arange(-2, 3), "x": np.array([0.5, np.nan, np.inf])})
    assert_same_bits(loaded["ids"], np.arange(-2, 3, dtype=np.int32))
    assert not recwarn
    for x in np.array([2**31]), np.array(2**32, np.uint64), np.array([1e300]):
        with raises("'big'", "jax_enable_x64"):
            load(tmp_path, {"big": x})
    with pytest.warns(UserWarning, match="'x'.*rounded"):
        assert load(tmp_path, {"x": np.array(0.1)})["x"] == np.float32(0.1)


@pytest.mark.parametrize("sharded", [False, True])
def test_arrays_outlive_the_file(tmp_path, sharded):
    x, file = np.arange(4096, dtype=np.float32), tmp_path / "a.safetensors"
    header = json.dumps({"x": entry(0, x.nbytes, x.shape)}).encode().ljust(4096 - 8)
    file.write_bytes(file_bytes(header, x.tobytes()))  # aligned, which lets JAX adopt memory
    loaded = mx.load_safetensors(file, shardings=on("y") if sharded else None)
    file.write_bytes(bytes(file.stat().st_size))
    assert_same_bits(loaded["x"], x)


@pytest.mark.parametrize("storage", [E4M3, E5M2, INT8])
@pytest.mark.parametrize(
    ("shape", "suffix", "scale_shape", "config", "block"),
    [
        ((200, 300), "_scale_inv", (2, 3), None, (128, 128)),
        ((200, 300), "_scale_inv", (2, 3), {}, (128, 128)),
        ((200, 300), "_scale_inv", (2, 3), blocks_of(100, 100), (100, 100)),
        ((200, 300), "_scale_inv", (4, 10), {"text_config": blocks_of(64, 32)}, (64, 32)),
        ((200, 300), "_scale_inv", (), None, (None, None)),
        ((64, 64), "_scale_inv", (1, 1), None, (128, 128)),
        ((3, 200, 300), "_scale_inv", (3, 2, 3), None, (128, 128)),
        ((200, 300), "_scale", (), None, (None, None)),
        ((200, 300), "_scale", (1,), blocks_of(128, 128), (None, None)),
        ((200, 300), "_scale", (1, 1), None, (None, None)),
        ((200, 200), "_scale", (200,), None, (1, None)),
        ((200, 300), "_scale", (200, 1), None, (1, None)),
        ((200, 300), "_scale", (2, 3), None, (128, 128)),
        ((200, 300), "_scale", (4, 5), groups_of({"block_structure": [64, 64]}), (64, 64)),
        ((8, 64), "_scale", (8, 2), groups_of({"strategy": "group", "group_size": 32}), (1, 32)),
        ((3, 20, 30), "_scale", (), None, (None, None)),
        ((3, 20, 30), "_scale", (3,), None, (None, None)),
        ((3, 20, 30), "_scale", (3, 20), None, (1, None)),
        ((3, 20, 30), "_scale", (3, 20, 1), None, (1, None)),
    ],
)
def test_scales(tmp_path, rng, storage, shape, suffix, scale_shape, config, block):
    w, s = values(rng, *shape, dtype=storage), scales(rng, *scale_shape, dtype=F16)
    loaded = load(tmp_path, {"a.weight": w, f"a.weight{suffix}": s}, config)
    assert list(loaded) == ["a.weight"]
    assert loaded["a.weight"].block == block
    each = f64(s).reshape(s.shape + (1,) * (w.ndim - s.ndim))
    np.testing.assert_array_equal(
        dequantized(loaded["a.weight"]), f64(w) * spread(each, block, shape)
    )


def test_what_is_joined(tmp_path, rng):
    plain = {"a.input_scale": scales(rng), "logit_scale": scales(rng), "logit": scales(rng, 2, 2)}
    tensors = {
        "experts.up_proj": values(rng, 2, 8, 8),
        "experts.up_proj_scale_inv": np.full((2, 1, 1), 0.25).astype(jnp.float8_e8m0fnu),
        "a.weight": values(rng, 8, 8, dtype=INT8),
        "a.weight_scale": scales(rng, 8, 1),
        "a.weight_zero_point": np.zeros((8, 1), INT8),
        **plain,
    }
    loaded = load(tmp_path, tensors, blocks_of(128, 128))
    assert set(loaded) == {"experts.up_proj", "a.weight", *plain}
    expected = f64(tensors["experts.up_proj"][1]) / 4
    np.testing.assert_array_equal(dequantized(loaded["experts.up_proj"][1]), expected)
    jax.tree.map(assert_same_bits, load(tmp_path, tensors, join_scales=False), tensors)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"weight": W}, None, "'a.weight_scale_inv'"),
        ({"weight": W.astype(INT8)}, groups_of({}), "has no scale"),
        ({"up_proj": W}, blocks_of(128, 128), "'a.up_proj_scale_inv'"),
        ({"weight_scale_inv": S}, None, "has no weight 'a.weight'"),
        ({"weight": W, "weight_scale_inv": S.T}, None, "needs (2, 3)"),
        ({"weight": W, "weight_scale_inv": S}, blocks_of(64, 64), "needs (4, 5)"),
        ({"weight": W, "weight_scale_inv": S[0, :1]}, blocks_of(128, 128), "needs (2, 3)"),
        ({"weight": W, "weight_scale": np.ones(300, F16)}, None, "(200, 1) per channel"),
        ({"weight": W, "weight_scale": S, "weight_scale_inv": S}, None, "two scales"),
        ({"weight": W, "weight_scale": S.astype(np.uint8)}, None, "not floating-point"),
        ({"weight": W.astype(BF16), "weight_scale_inv": S}, None, "not bfloat16"),
        ({"weight": W[0], "weight_scale": S[0]}, None, "must be a matrix"),
        ({"weight": W, "weight_scale": S, "weight_zero_point": S}, None, "a.weight_zero_point"),
        ({"weight": W, "weight_scale": S, "weight_scale_2": S}, None, "a.weight_scale_2"),
        (
            {"weight": W, "weight_scale": S},
            groups_of({"block_structure": [128, 128]}, {"block_structure": [100, 100]}),
            "several blocks",
        ),
    ],
)
def test_weights_and_scales_that_do_not_go_together(tmp_path, tensors, config, message):
    with raises(message, "'a.", "model.safetensors"):
        load(tmp_path, {f"a.{name}": x for name, x in tensors.items()}, config)


DAMAGED = {
    "truncated": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "<!DOCTYPE": b"<!DOCTYPE html><title>Not found</title>",
    f"header of {2**64 - 1} bytes": b"\xff" * 8 + b"{}",
    "inside its header": file_bytes({"x": entry(0, 4)})[:20],
    "not valid JSON": file_bytes(b"{\xff"),
    "valid JSON": file_bytes(b"[" * 100_000),
    "JSON object": file_bytes([]),
    "'x' appears twice": file_bytes(b'{"x": {}, "x": {}}'),
    "entry is 3": file_bytes({"x": 3}),
    "[-1, -1]": file_bytes({"x": entry(0, 4, (-1, -1))}, bytes(4)),
    "[1.0]": file_bytes({"x": entry(0, 4, (1.0,))}, bytes(4)),
    "[-4, 0]": file_bytes({"x": entry(-4, 0)}),
    "no array can have": file_bytes({"x": entry(0, 0, (0, 2**70))}),
    "dtype 'F12'": file_bytes({"x": entry(0, 4, dtype="F12")}, bytes(4)),
    "takes 8 bytes": file_bytes({"x": entry(0, 4, (2,))}, bytes(4)),
    "span -4": file_bytes({"x": entry(4, 0)}, bytes(4)),
    "'x' ends at": file_bytes({"x": entry(0, 4)}, bytes(3)),
    "overlaps 'x'": file_bytes({"x": entry(0, 4), "y": entry(2, 6)}, bytes(6)),
    "follows 4 bytes": file_bytes({"x": entry(4, 8)}, bytes(8)),
    "ends with 1 bytes": file_bytes({"x": entry(0, 4)}, bytes(5)),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_shards(tmp_path, saved, message):
    (tmp_path / SECOND).write_bytes(DAMAGED[message])
    with raises(SECOND, message):
        mx.load_safetensors(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", "{", "not valid JSON"),
        ("config.json", [], "JSON object"),
        ("config.json", {"quantization_config": "fp8"}, "must be an object"),
        ("config.json", blocks_of(128), "weight_block_size"),
        ("config.json", blocks_of(128, 0), "weight_block_size"),
        (INDEX, "", "not valid JSON"),
        (INDEX, "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (INDEX, {}, "weight_map"),
        (INDEX, {"weight_map": {KV: 1}}, "weight_map"),
        (INDEX, {"weight_map": {"absent": FIRST}}, f"{FIRST} lacks 'absent'"),
        (INDEX, {"weight_map": {KV: SECOND, NORM: FIRST}}, f"{SECOND} lacks '{KV}'"),
        (INDEX, {"weight_map": {KV: f"../{FIRST}"}}, "outside its folder"),
        (INDEX, {"weight_map": {KV: f"/{FIRST}"}}, "outside its folder"),
    ],
)
def test_damaged_json(tmp_path, saved, name, content, message):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    with raises(name, message):
        mx.load_safetensors(tmp_path)


def test_missing_files(tmp_path, saved):
    for removed, named in (SECOND, SECOND), (INDEX, SECOND), (FIRST, "no .safetensors files"):
        (tmp_path / removed).unlink()
        with raises(named, error=FileNotFoundError):
            mx.load_safetensors(tmp_path)
    with raises("absent", error=FileNotFoundError):
        mx.load_safetensors(tmp_path / "absent")


def test_a_tensor_in_two_shards(tmp_path, saved):
    save(tmp_path / SECOND, saved)
    with raises(NORM, FIRST, SECOND):
        mx.load_safetensors(tmp_path)


def test_a_file_that_shrinks_during_the_load(tmp_path, saved):
    with raises(SECOND, "truncated"):
        mx.load_safetensors(
            tmp_path, shardings=lambda *_: (tmp_path / SECOND).write_text("") or None
        )


def test_one_place_for_everything(tmp_path, saved):
    assert not any(x.committed for x in jax.tree.leaves(mx.load_safetensors(tmp_path)))
    device = jax.devices("cpu")[3]
    loaded = mx.load_safetensors(tmp_path, shardings=device)
    assert all(x.devices() == {device} for x in jax.tree.leaves(loaded))
    with jax.set_mesh(on().mesh):
        loaded = mx.load_safetensors(tmp_path, shardings=P("x"))
    assert all(x.sharding.spec == P("x") for x in jax.tree.leaves(loaded[UP]))
    assert_loaded(loaded, saved)


def test_shardings_by_name(tmp_path, saved):
    loaded = mx.load_safetensors(tmp_path, shardings={KV: on("x", "y"), UP: on("x")})
    assert_loaded(loaded, saved)
    assert list(map(shard_shape, jax.tree.leaves(loaded[KV]))) == [(288, 128), (5, 1)]
    assert list(map(shard_shape, jax.tree.leaves(loaded[UP]))) == [(128, 512), (1, 4)]
    assert not loaded[NORM].committed


def test_each_part_is_read_once(tmp_path, saved, monkeypatch):
    shapes, read = [], Tensor.read

    def counting_read(tensor, *index):
        part = read(tensor, *index)
        shapes.extend([part.shape] if tensor.name == KV else [])
        return part

    monkeypatch.setattr(Tensor, "read", counting_read)
    loaded = mx.load_safetensors(tmp_path, shardings=lambda _, shape: on(*["y"][: len(shape) - 1]))
    assert shapes == [(144, 512)] * 4
    assert_loaded(loaded, saved)


def test_shardings_that_do_not_fit(tmp_path, saved):
    with raises("'typo'"):
        mx.load_safetensors(tmp_path, shardings={"typo": on()})
    with raises(NORM, "(512,)"):
        mx.load_safetensors(tmp_path, shardings=on("x", "y"))
    with raises("jax.set_mesh"):
        mx.load_safetensors(tmp_path, shardings=P("x"))
    with raises(KV, "'x'", error=TypeError):
        mx.load_safetensors(tmp_path, shardings={KV: "x"})
    with raises("'odd'", "(7,)"):
        load(tmp_path, {"odd": np.ones(7, F16)}, shardings=on("x"))


def test_scales_as_image_models_name_them(tmp_path, rng):
    w, s = values(rng, 8, 16), scales(rng)
    plain = {"fc.scale_input": scales(rng), "scaled_fp8": np.zeros(2, E4M3)}
    loaded = load(tmp_path, {"fc.weight": w, "fc.scale_weight": s, **plain})
    assert set(loaded) == {"fc.weight", *plain}
    np.testing.assert_array_equal(dequantized(loaded["fc.weight"]), f64(w) * f64(s))


@pytest.mark.parametrize(
    ("files", "read"),
    [
        (["model", "consolidated", "adapter_model", "model-00001-of-00001"], ["model"]),
        (["model-1-of-2", "model-2-of-2", "adapter_model"], ["model-1-of-2", "model-2-of-2"]),
        (["part_0", "part_1"], ["part_0", "part_1"]),
        (["consolidated", "adapter_model"], None),
        (["unet-1-of-2", "unet-2-of-2", "vae"], None),
        (["model-1-of-1", "model-1-of-2", "model-2-of-2"], None),
    ],
)
def test_only_one_of_a_folders_checkpoints_is_read(tmp_path, files, read):
    for name in files:
        save(tmp_path / f"{name}.safetensors", {name: S})
    if read:
        assert list(mx.load_safetensors(tmp_path)) == read
    else:
        with raises("several checkpoints", *(f"{name}.safetensors" for name in files)):
            mx.load_safetensors(tmp_path)
