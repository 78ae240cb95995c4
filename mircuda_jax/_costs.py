from mircuda_jax._device import Device
from mircuda_jax._plans import *

def microseconds(problem: Problem, plan: Plan, device: Device) -> float:
    p = problem
    if isinstance(plan, PortablePlan):
        return 3 + p.k / 8 * 0.4 * ceil_div(p.batch * ceil_div(p.m, 64) * ceil_div(p.n, 64), 528)
    dram = p.batch * (p.m + p.n) * p.k * p.b.bytes / 3e6
    if isinstance(plan, FewRowsPlan):
        blocks = p.batch * ceil_div(p.n, plan.tile_n) * plan.split
        per = ceil_div(blocks, 132) * ceil_div(p.k_blocks, plan.split) * (plan.tile_m + plan.tile_n) * 128 / 50e3
        return 2.5 + max(dram, per) + 0.1 * plan.split + 0.01 * per + (plan.tile_m > 64) * 3
    c = plan.cluster_m * plan.cluster_n
    tiles = p.batch * ceil_div(p.m, plan.tile_m * plan.cluster_m) * ceil_div(p.n, plan.tile_n * plan.cluster_n)
    waves = ceil_div(tiles, device.multiprocessors // c)
    block = plan.tile_m * plan.tile_n / 32 * (1.5 if plan.tile_m == 64 else 1) + (plan.tile_m / plan.cluster_n + plan.tile_n / plan.cluster_m) * 1.0
    return 4 + max(dram, waves * (p.k_blocks * block + 1000) / 2000)
