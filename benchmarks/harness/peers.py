"""cuBLAS, through PyTorch, and DeepGEMM. A peer that is not installed stays out of the race.

Their operands come ready: quantized, laid out and padded at no cost to them.
"""

import importlib
import importlib.util
from typing import Any

import numpy as np

from benchmarks.harness.clock import Thunk

torch: Any = None
deep_gemm: Any = None


def invite() -> None:
    """Imports the peers that are installed. Until then there are none."""
    global torch, deep_gemm
    torch = _optional("torch")
    deep_gemm = torch and _optional("deep_gemm")


def _optional(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _fp8(rows: int, depth: int, block_rows: int) -> tuple[Any, Any]:
    """Values that fill e4m3's range as quantized ones do, and scales as DeepGEMM wants them."""
    values = (_normal(rows, depth) * 150).clamp(-448, 448).to(torch.float8_e4m3fn)
    if block_rows == 1:
        return values, (torch.rand(depth // 128, rows + -rows % 4, device="cuda") + 0.5).T[:rows]
    return values, torch.rand(-(-rows // 128), depth // 128, device="cuda") + 0.5


def bf16(m: int, n: int, k: int) -> dict[str, Thunk]:
    if not torch:
        return {}
    x, w, transposed, y = _normal(m, k), _normal(k, n), _normal(n, k), _normal(m, n)
    peers = {
        "cublas-nn": lambda: torch.mm(x, w, out=y),
        "cublas-nt": lambda: torch.mm(x, transposed.T, out=y),
    }
    if deep_gemm:
        peers["deepgemm"] = lambda: deep_gemm.bf16_gemm_nt(x, transposed, y, compiled_dims="nk")
    return peers


def int4(m: int, n: int, k: int) -> dict[str, Thunk]:
    """PyTorch's own, with a scale and an offset for each 128."""
    if not torch:
        return {}
    pairs = torch.randint(0, 256, (n, k // 2), device="cuda", dtype=torch.uint8)
    x, w, factors = (
        _normal(m, k),
        torch._convert_weight_to_int4pack(pairs, 8),
        _normal(k // 128, n, 2),
    )
    return {"torch-int4pack": lambda: torch._weight_int4pack_mm(x, w, 128, factors)}


def block_fp8(m: int, n: int, k: int) -> dict[str, Thunk]:
    if not deep_gemm:
        return {}
    x, w, y = _fp8(m, k, 1), _fp8(n, k, 128), _normal(m, n)
    return {"deepgemm": lambda: deep_gemm.fp8_gemm_nt(x, w, y, compiled_dims="nk")}


def tensor_fp8(m: int, n: int, k: int) -> dict[str, Thunk]:
    if not torch:
        return {}
    (x, _), (w, _), one = _fp8(m, k, 1), _fp8(n, k, 128), torch.ones((), device="cuda")
    return {"cublas-tensor": lambda: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)}


def weight_gradient(m: int, n: int, k: int) -> dict[str, Thunk]:
    """DeepGEMM's only kernel for this adds into an f32 result."""
    if not deep_gemm:
        return {}
    g, x, dw = _fp8(n, m, 1), _fp8(k, m, 1), _normal(n, k).float()
    settings = {"c": dw, "recipe": (1, 1, 128), "compiled_dims": "mn"}
    return {"deepgemm": lambda: deep_gemm.fp8_gemm_nt(g, x, dw, **settings)}


def _owners(sizes: np.ndarray) -> Any:
    """Each row's group, or -1, once groups are padded to the 128 rows that DeepGEMM needs."""
    runs = [[group] * size + [-1] * (-size % 128) for group, size in enumerate(sizes.tolist())]
    return torch.tensor(np.concatenate(runs), device="cuda").int()


def grouped_bf16(sizes: np.ndarray, n: int, k: int) -> dict[str, Thunk]:
    if not torch:
        return {}
    x, w = _normal(sizes.sum(), k), _normal(len(sizes), k, n)
    ends = torch.tensor(sizes.cumsum(), device="cuda").int()
    peers = {"torch-grouped": lambda: torch._grouped_mm(x, w, offs=ends)}
    if deep_gemm:
        owners = _owners(sizes)
        operands = _normal(len(owners), k), _normal(len(sizes), n, k), _normal(len(owners), n)
        peers["deepgemm"] = lambda: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(*operands, owners)
    return peers


def grouped_fp8(sizes: np.ndarray, n: int, k: int) -> dict[str, Thunk]:
    if not deep_gemm:
        return {}
    owners = _owners(sizes)
    w = tuple(part.unflatten(0, (len(sizes), -1)) for part in _fp8(len(sizes) * n, k, 128))
    x, y = _fp8(len(owners), k, 1), _normal(len(owners), n)
    return {"deepgemm": lambda: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(x, w, y, owners)}


def copy(*shape: int) -> dict[str, Thunk]:
    if not torch:
        return {}
    source, target = _normal(*shape), _normal(*shape)
    return {"torch-copy": lambda: target.copy_(source)}
