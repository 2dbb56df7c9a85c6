"""The GPUs and TPUs that can be planned for without having one."""

from dataclasses import dataclass, replace

from ceg_jax.hardware.roofline import Rates


@dataclass(frozen=True)
class Gpu:
    kind: str  # as the driver names it
    capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    threads_per_core: int
    shared_kib_per_core: int
    l2_mib: int
    clock_ghz: float
    memory_bytes: int
    memory_bandwidth: int
    rates: Rates

    def target_config(self) -> str:
        """XLA's GpuTargetConfigProto, as text."""
        return f"""
            gpu_device_info {{
              threads_per_block_limit: 1024
              threads_per_warp: 32
              shared_memory_per_block: 49152
              shared_memory_per_block_optin: {(self.shared_kib_per_core - 1) * 1024}
              shared_memory_per_core: {self.shared_kib_per_core * 1024}
              threads_per_core_limit: {self.threads_per_core}
              core_count: {self.cores}
              fpus_per_core: {self.fpus_per_core}
              block_dim_limit_x: 2147483647
              block_dim_limit_y: 65535
              block_dim_limit_z: 65535
              memory_bandwidth: {self.memory_bandwidth}
              l2_cache_size: {self.l2_mib * 2**20}
              clock_rate_ghz: {self.clock_ghz}
              device_memory_size: {self.memory_bytes}
              registers_per_core_limit: 65536
              registers_per_block_limit: 65536
              cuda_compute_capability {{ major: {self.capability[0]} minor: {self.capability[1]} }}
            }}
            platform_name: "CUDA"
            dnn_version_info {{ major: 9 minor: 10 }}
            device_description_str: "{self.kind}"
        """


# The H100's rates are what large products and copies reach. The H200 is the same chip, with the same share of its
# memory's bandwidth. The other rates are data sheets' peaks. Links are NVLink, and PCIe 4 for the L4.
# Between hosts, each H100 is assumed to have 400 Gb/s and each A100 200, while eight L4s share 100.
_H100 = Gpu(
    kind="NVIDIA H100 80GB HBM3",
    capability=(9, 0),
    cores=132,
    fpus_per_core=128,
    threads_per_core=2048,
    shared_kib_per_core=228,
    l2_mib=50,
    clock_ghz=1.98,
    memory_bytes=84_978_434_048,
    memory_bandwidth=3_352_320_000_000,
    rates=Rates(flops=798e12, memory=3.0e12, link=450e9, network=50e9),
)
_A100 = Gpu(
    kind="NVIDIA A100-SXM4-40GB",
    capability=(8, 0),
    cores=108,
    fpus_per_core=64,
    threads_per_core=2048,
    shared_kib_per_core=164,
    l2_mib=40,
    clock_ghz=1.41,
    memory_bytes=42_331_013_120,
    memory_bandwidth=1_555_200_000_000,
    rates=Rates(flops=312e12, memory=1.555e12, link=300e9, network=25e9),
)
GPUS = {
    "h100": _H100,
    "h200": replace(
        _H100,
        kind="NVIDIA H200",
        memory_bytes=150_000_000_000,
        memory_bandwidth=4_800_000_000_000,
        rates=replace(_H100.rates, memory=4.3e12),
    ),
    "a100-40gb": _A100,
    "a100-80gb": replace(
        _A100,
        kind="NVIDIA A100-SXM4-80GB",
        memory_bytes=85_100_068_864,
        memory_bandwidth=2_039_040_000_000,
        rates=replace(_A100.rates, memory=2.039e12),
    ),
    "l4": Gpu(
        kind="NVIDIA L4",
        capability=(8, 9),
        cores=58,
        fpus_per_core=128,
        threads_per_core=1536,
        shared_kib_per_core=100,
        l2_mib=48,
        clock_ghz=2.04,
        memory_bytes=23_612_293_120,
        memory_bandwidth=300_048_000_000,
        rates=Rates(flops=121e12, memory=0.3e12, link=32e9, network=1.5e9),
    ),
}


@dataclass(frozen=True)
class Tpu:
    kind: str  # as JAX names it
    memory_bytes: float
    most_on_one_host: int  # a larger slice has four chips a host
    rates: Rates


# These are published peaks for a chip. The link is two of its ports, a ring in both directions, on any host of a slice.
TPUS = {
    "v4": Tpu("TPU v4", 32e9, 4, Rates(flops=275e12, memory=1.23e12, link=90e9)),
    "v5e": Tpu("TPU v5 lite", 16e9, 8, Rates(flops=197e12, memory=0.82e12, link=90e9)),
    "v5p": Tpu("TPU v5", 95e9, 4, Rates(flops=459e12, memory=2.46e12, link=180e9)),
    "v6e": Tpu("TPU v6 lite", 32e9, 8, Rates(flops=918e12, memory=1.64e12, link=180e9)),
}
