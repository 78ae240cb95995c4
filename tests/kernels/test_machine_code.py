"""The kernels that releases described, and the record of machine code. Needs NVRTC but no GPU."""

from pathlib import Path

import pytest
from machine_code import COMPILER, checked, constants_of, fields, read_record

from mircuda_jax import _ffi
from mircuda_jax._cuda.runtime import FAMILIES

V1 = (Path(__file__).parents[1] / "released" / "v1.txt").read_text().splitlines()
RECORDED_WITH, DIGESTS = read_record()

# What each slot was in format v1, and in which order: operands, and then results.
ORDER = (
    "tiles input straight_maxima transposed_maxima a b a_scales b_scales b_index up up_scales"
    " up_index input0 input1 sizes skipped straight straight_scales transposed transposed_scales"
    " result output0 output1 output2 workspace"
)
SLOT_OF_FLAG = {
    "indexed": "b_index",
    "up_indexed": "up_index",
    "skips": "skipped",
    "skips_idle": "sizes",
    "gated": "up",
    "keeps_products": "output1",
}


def slots(kernel):
    return f"{fields(kernel)['operands']},{fields(kernel)['results']}".split(",")


def name(kernel):
    return kernel.split()[1]


# Another compiler makes other code, so one kernel of each family shows all that it can.
SAMPLE = DIGESTS if COMPILER == RECORDED_WITH else {name(x): x for x in DIGESTS}.values()


@pytest.mark.nvrtc
@pytest.mark.parametrize("kernel", list(SAMPLE), ids=name)
def test_the_sample_has_its_parts_and_its_recorded_code(kernel):
    """If the code was meant to change, time it and run machine_code.py."""
    code = checked(kernel)
    for released in V1:
        if constants_of(released) == kernel:
            assert code.shared_bytes <= int(fields(released)["shared_bytes"])
    if COMPILER == RECORDED_WITH:
        assert code.digest == DIGESTS[kernel]


def test_the_sample_has_every_released_kernel():
    assert {name(kernel) for kernel in V1} <= set(FAMILIES)
    assert {constants_of(kernel) for kernel in V1} <= set(DIGESTS)


@pytest.mark.parametrize("released", V1, ids=name)
def test_a_released_description_keeps_its_meaning(released):
    upgraded = _ffi.upgraded(released)
    old, new, named = fields(released), fields(upgraded), slots(upgraded)
    assert upgraded.split()[:2] == ["v2", name(released)]
    assert _ffi.upgraded(upgraded) == upgraded

    dropped = {"shared_bytes", "cluster_n", "indexed", "up_indexed", "skips", "skips_idle"}
    dropped |= {"bias", "residual", "keeps_products"}
    assert {key: new.get(key) for key in old} == {**old, **dict.fromkeys(dropped & set(old))}
    lists = {"operands", "results", "inputs", "outputs", "rough"}
    assert {new[key] for key in new.keys() - old.keys() - lists - {"rounds"}} <= {"false"}
    assert new.get("rounds") == ("1" if name(released) in ("hopper", "split_k", "ragged") else None)
    if "steps" in old:
        kept = [0, 1][: len({"output1", "output2"} & set(named))]
        values = [4 + old["steps"].count(","), *kept]
        assert new["outputs"] == ",".join(f"store.{value}.{old['result']}" for value in values)
        assert new["rough"] == str(old["result"] != "f32").lower()

    assert named == [slot for slot in ORDER.split() if slot in named]
    for flag, slot in SLOT_OF_FLAG.items():
        assert flag not in old or (slot in named) == (old[flag] == "true")
    for side in "a", "b":
        assert (f"{side}_scales" in named) == (f"{side}_scale_rows" in old)
    for copy in "straight", "transposed":
        assert (f"{copy}_scales" in named) == (old.get(copy, "no_copy") != "no_copy")
        assert (f"{copy}_maxima" in named) == (old.get(copy) == "given")
    for i, (addend, kind) in enumerate([("bias", "column"), ("residual", "tile")]):
        assert (f"input{i}" in named) == (old.get(addend, "none") != "none")
        assert f"input{i}" not in named or new["inputs"].split(",")[i] == f"{kind}.{old[addend]}"


def test_a_cluster_along_n_is_refused():
    released = next(kernel for kernel in V1 if name(kernel) == "hopper")
    with pytest.raises(RuntimeError, match="cluster_n"):
        _ffi.upgraded(released.replace("cluster_n=1", "cluster_n=2"))


@pytest.mark.parametrize("released", V1, ids=name)
def test_only_what_is_moved_in_vectors_must_be_aligned(released):
    kernel = _ffi.upgraded(released)
    words, needs = fields(kernel), {slot: _ffi.alignment(kernel, slot) for slot in slots(kernel)}
    for slot, alignment in needs.items():
        if slot in ("a", "b", "up"):
            assert alignment == (1 if words.get("tensor_cores") == "false" else 16)
        elif slot == "a_scales":
            by_tma = "true" in (words.get("bulk_scales"), words.get("boxed_scales"))
            assert alignment == (16 if by_tma else 1)
        elif slot == "b_scales":
            by_tma = (words.get("bulk_scales"), words["scaling"]) == ("true", "column_scaled")
            assert alignment == (16 if by_tma else 1)
        elif slot.endswith(("_scales", "_index", "_maxima", "input0", "sizes", "skipped")):
            assert alignment == 1
        elif "aligned_result" in words:
            assert alignment == (16 if words["aligned_result"] == "true" else 1)
