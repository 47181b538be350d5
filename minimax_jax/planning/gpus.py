"""The GPUs that can be planned for, and stand-ins for them that XLA compiles for."""

import math
from dataclasses import dataclass

import jax
from jax.experimental import topologies

from minimax_jax.errors import InputError, check_choice

PER_HOST = 8
NETWORK_BANDWIDTH = 50 * 10**9
"""Between hosts, for each GPU in each direction: an adapter of 400 Gb/s."""


@dataclass(frozen=True)
class GPU:
    device_kind: str
    gibibytes: int
    """The memory that the driver offers, rounded down. It is a little under what the data sheet says."""
    gigabytes_per_second: int
    capability: tuple[int, int] | None
    """CUDA's compute capability, or None for another maker's GPU."""
    multiprocessors: int
    shared_kibibytes: int
    """Shared memory in each multiprocessor, of which a block can have all but one."""
    nvlinks: int = 0
    """With none, XLA leaves even the smallest sum over devices to NCCL."""
    link_gigabytes_per_second: int = 32
    """To the others in its host, in each direction. The default is that of PCIe 4."""
    fp8: str = "fp8_e4m3fn"

    @property
    def memory(self) -> int:
        return self.gibibytes * 2**30

    @property
    def bandwidth(self) -> int:
        return self.gigabytes_per_second * 10**9


GPUS = {
    "h100": GPU("NVIDIA H100 80GB HBM3", 79, 3350, (9, 0), 132, 228, nvlinks=18, link_gigabytes_per_second=450),
    "h200": GPU("NVIDIA H200", 139, 4800, (9, 0), 132, 228, nvlinks=18, link_gigabytes_per_second=450),
    "h20": GPU("NVIDIA H20", 95, 4000, (9, 0), 78, 228, nvlinks=18, link_gigabytes_per_second=450),
    "a100": GPU("NVIDIA A100-SXM4-80GB", 79, 2039, (8, 0), 108, 164, nvlinks=12, link_gigabytes_per_second=300),
    "a100-40gb": GPU("NVIDIA A100-SXM4-40GB", 39, 1555, (8, 0), 108, 164, nvlinks=12, link_gigabytes_per_second=300),
    "b200": GPU("NVIDIA B200", 178, 7700, (10, 0), 148, 228, nvlinks=18, link_gigabytes_per_second=900),
    "l40s": GPU("NVIDIA L40S", 44, 864, (8, 9), 142, 100),
    "rtx4090": GPU("NVIDIA GeForce RTX 4090", 23, 1008, (8, 9), 128, 100),
    "mi300x": GPU("AMD Instinct MI300X", 191, 5300, None, 304, 64, link_gigabytes_per_second=448, fp8="fp8_e4m3fnuz"),
}


def find_gpu(name: str) -> GPU:
    check_choice("gpu", name.lower(), GPUS)
    return GPUS[name.lower()]


def per_host(count: int) -> int:
    return count if count <= PER_HOST else math.gcd(count, PER_HOST)


def stand_ins(gpu: GPU, count: int, pool: int | None = None) -> list[jax.Device]:
    """Devices that can be compiled for but not run on, spread evenly over as few hosts as can be.

    XLA schedules for the size of JAX's `pool`. With no real device it assumes four fifths of the stated memory.
    """
    target = _target(gpu, gpu.memory if pool is None else pool * 5 // 4)
    topology = f"1x{count // per_host(count)}x{per_host(count)}"
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=topology).devices


def check_compilable(gpu: GPU) -> tuple[int, int]:
    if gpu.capability is None:
        raise InputError(f"Only NVIDIA's GPUs can be compiled for with none present, not the {gpu.device_kind}.")
    return gpu.capability


def _target(gpu: GPU, memory: int) -> str:
    """XLA's GpuTargetConfigProto. The clock and the L2 cache only steer its cost model, so an H100's serve for all."""
    major, minor = check_compilable(gpu)
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.device_kind}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
          driver_version: "13.0.0"
          runtime_version: "13.0.0"
          core_count: {gpu.multiprocessors}
          fpus_per_core: 128
          clock_rate_ghz: 1.98
          device_memory_size: {memory}
          memory_bandwidth: {gpu.bandwidth}
          l2_cache_size: {50 * 2**20}
          shared_memory_per_core: {gpu.shared_kibibytes * 1024}
          shared_memory_per_block: {48 * 1024}
          shared_memory_per_block_optin: {(gpu.shared_kibibytes - 1) * 1024}
          registers_per_core_limit: {2**16}
          registers_per_block_limit: {2**16}
          threads_per_warp: 32
          threads_per_block_limit: 1024
          threads_per_core_limit: {1536 if (major, minor) == (8, 9) else 2048}
          block_dim_limit_x: {2**31 - 1}
          block_dim_limit_y: {2**16 - 1}
          block_dim_limit_z: {2**16 - 1}
          device_interconnect_info {{ active_links: {gpu.nvlinks} }}
        }}
    """
