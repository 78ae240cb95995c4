"""The GPU that products are planned for."""

import dataclasses

import jax


@dataclasses.dataclass(frozen=True)
class Device:
    """What the planner knows of a GPU. `capability` is 90 for sm_90."""

    capability: int
    multiprocessors: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    def limited_to(self, max_sms: int | None) -> "Device":
        return Device(self.capability, min(self.multiprocessors, max_sms or self.multiprocessors))


H100 = Device(capability=90, multiprocessors=132)


def cuda_device() -> Device | None:
    """This process's first CUDA device, if it has one."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    return Device(int(device.compute_capability.replace(".", "")), device.core_count)
