"""Compiles and disassembles kernels, and keeps a record of the machine code of a sample.

A change that should alter no kernel is proved by the record. After one that does, and once the
kernels have been timed, run this file: it rewrites the record and lists what changed. To add a
kernel to the sample, first add a line with a dash and its description.
"""

import dataclasses
import functools
import hashlib
import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from cuda import pathfinder

from mircuda_jax import _ffi
from mircuda_jax._cuda import runtime
from mircuda_jax._planning import plans, problems

RECORD = Path(__file__).with_suffix(".txt")
COMPILER = f"NVRTC {importlib.metadata.version('nvidia-cuda-nvrtc')}"
_PLANS = {
    "hopper": plans.HopperPlan,
    "split_k": plans.HopperPlan,
    "ragged": plans.RaggedPlan,
    "few_rows": plans.FewRowsPlan,
    "side_by_side": plans.FewRowsPlan,
}
# The tensor-core instruction for each type of operand.
_WGMMA = {"bf16": "HGMMA", "f16": "HGMMA", "f32": "HGMMA", "e4m3": "QGMMA", "s8": "IGMMA"}


def fields(kernel):
    return dict(re.findall(r"(\w+)=(\S+)", kernel))


def constants_of(kernel):
    """The part of a description that is compiled, in the current format."""
    return _ffi.upgraded(kernel).partition(" ;")[0]


@dataclasses.dataclass(frozen=True)
class Compiled:
    kernel: str
    cubin: bytes = dataclasses.field(repr=False)
    log: str

    @functools.cached_property
    def listing(self):
        """Each instruction, with its operands."""
        program = pathfinder.find_nvidia_binary_utility("nvdisasm") or shutil.which("nvdisasm")
        assert program, "nvdisasm was not found. Install it with: pip install nvidia-cuda-nvdisasm"
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.cubin)
            command = [program, "--print-code", "--no-dataflow", file.name]
            text = subprocess.check_output(command, text=True)
        return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", text)

    @property
    def instructions(self):
        """Their names, as in `LDG.E.128`."""
        return {re.sub(r"^@\S+\s+", "", line).split()[0] for line in self.listing}

    @property
    def opcodes(self):
        return {name.split(".")[0] for name in self.instructions}

    @property
    def digest(self):
        return hashlib.sha256("\n".join(self.listing).encode()).hexdigest()[:16]

    @property
    def shared_bytes(self):
        return _ffi.shared_bytes(self.cubin)


@functools.cache
def _compile(constants, capability, copying):
    runtime.find_toolchain()
    return Compiled(constants, *_ffi.compile(constants, capability, copying))


def compiled(kernel, capability=90, copying=False):
    return _compile(constants_of(kernel), capability, copying)


def estimated_shared_bytes(kernel):
    """What the planner expects of a kernel with these constants."""
    words, kind = fields(kernel), _PLANS[kernel.split()[1]]
    values = {key: int(word) if word.isdigit() else word == "true" for key, word in words.items()}
    values["quantizes"] = words["a"] != words.get("a_storage", words["a"])
    plan = kind(**{f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values})
    side, fusion = (
        problems.Side(words["b"], values["b_k_major"]),
        problems.Fusion(gated=values["gated"]),
    )
    problem = problems.Problem(1, 1, 1, 1, side, side, words["result"], words["scaling"])
    return plan.shared_bytes(dataclasses.replace(problem, raw_tokens=words["a"], fusion=fusion))


def _check_packed(code, words):
    values = {key: int(word) if word.isdigit() else word == "true" for key, word in words.items()}
    names = [field.name for field in dataclasses.fields(plans.PackedPlan) if field.name in values]
    schedule = "ragged" if "ragged" in words else "few_rows"
    plan = plans.PackedPlan(schedule, **{name: values[name] for name in names})
    packing = problems.Packing(
        words["b"], words["b_scales"], values["group"], values["zero_points"]
    )
    side, fusion = problems.Side(words["a"]), problems.Fusion(gated=values["gated"])
    problem = problems.Problem(1, 1, 1, 1, side, side, "bf16", fusion=fusion, packing=packing)
    assert code.shared_bytes == plan.shared_bytes(problem)
    assert {_WGMMA[words["a"]], "UTMALDG"} <= code.opcodes
    assert ("UTMALDG.3D.MULTICAST" in code.instructions) == (plan.cluster_n > 1)
    assert ("UTMASTG" in code.opcodes) == plan.line_stores
    assert ("STAS" in code.opcodes) == (plan.split > 1)


def _check_inputs_are_read_before_their_release(code):
    """Each `ldmatrix` of a staged input must have a fence before the next arrival on a barrier."""
    names = (re.sub(r"^@\S+\s+", "", line).split()[0] for line in code.listing)
    kept = " ".join(x for x in names if x.startswith(("LDSM.16.M88", "MEMBAR", "SYNCS.ARRIVE")))
    assert not re.search(r"LDSM\S+ SYNCS", kept), f"a stage is released too soon in {code}"


def _check_local_memory(code, most):
    """None of it may be used among the products."""
    sizes = re.findall(r"(\d+) bytes (?:stack|spill)", code.log)
    assert max(map(int, sizes)) <= most, f"registers spill, or arrays lie in memory, in {code}"
    products = [i for i, line in enumerate(code.listing) if "GMMA" in line] or [0]
    assert not re.search(r"\b(STL|LDL)", " ".join(code.listing[products[0] : products[-1]]))


def checked(kernel, capability=90, spilled=0):
    """Compiles a kernel, which must have the parts that its constants name and no slow way out.

    So many bytes may be `spilled` outside its main loop.
    """
    code = compiled(kernel, capability)
    family, words = code.kernel.split()[1], fields(code.kernel)
    assert not re.search(r"C75\d\d", code.log), f"ptxas serialized wgmma in {code}"
    _check_local_memory(code, spilled)
    # Each waits for the previous kernel. No product can release the next one early.
    assert ("ACQBULK" in code.opcodes) == (capability == 90)
    assert ("PREEXIT" in code.opcodes) == family.startswith(("quantize", "pointwise"))
    if family in _PLANS:
        assert code.shared_bytes == estimated_shared_bytes(code.kernel)
        assert {_WGMMA[words["b"]], "UTMALDG"} <= code.opcodes
        assert ("UTMALDG.3D.MULTICAST" in code.instructions) == (words.get("cluster_m", "1") != "1")
        gathers = "gathered=true" in code.kernel
        assert ("UBLKCP" in code.opcodes) == (words.get("bulk_scales") == "true" and not gathers)
        assert "LDGSTS" in code.opcodes or not gathers
        stores = "store" in words.get("outputs", "store")
        assert ("UTMASTG" in code.opcodes) == (stores and words.get("aligned_result") == "true")
        assert ("STAS" in code.opcodes) == (words.get("split", "1") != "1")
        if words.get("staged_inputs") == "true":
            _check_inputs_are_read_before_their_release(code)
    elif family.startswith("packed"):
        _check_packed(code, words)
    elif family == "portable":
        assert code.shared_bytes <= 99 * 1024  # all that sm_86 and sm_89 have
        assert ({"HMMA", "LDGSTS"} <= code.opcodes) == (words["tensor_cores"] == "true")
    elif family == "pointwise":
        assert int(words["resident_blocks"]) * (code.shared_bytes + 1024) <= 228 * 1024
        assert ("LDGSTS" in code.opcodes) == ("tile" in words["inputs"])
    elif family == "spread_rows" or words.get("aligned_columns") == "true":
        assert any(re.match(r"LDG.*\.128", name) for name in code.instructions)
    return code


def read_record():
    """The compiler that it was taken with, and each kernel's digest."""
    compiler, *lines = RECORD.read_text().splitlines()
    return compiler, {kernel: digest for digest, kernel in (line.split(" ", 1) for line in lines)}


if __name__ == "__main__":
    lines = []
    for kernel, recorded in read_record()[1].items():
        code = compiled(kernel)
        lines.append(f"{code.digest} {code.kernel}")
        if code.digest != recorded:
            print("changed:", code.kernel)
    RECORD.write_text("\n".join([COMPILER, *sorted(lines, key=lambda line: line[17:]), ""]))
