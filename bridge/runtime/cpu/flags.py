"""The flags that XLA's CPU back end runs with."""

import os

from jax.extend.backend import get_compile_options

FLAGS = (
    # A slow hook keeps the other CPU devices waiting at a collective, and XLA would abort.
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=600",
    "--xla_cpu_collective_call_terminate_timeout_seconds=86400",
    # YNNPACK's fused reductions, which are on by default, give wrong sums, drop NaN and crash
    # (JAX 0.10.2). These two survive scripts/sweep_fusions.py.
    "--xla_cpu_experimental_ynn_fusion_type=individual_dot,individual_convolution",
    # With shardings that name mesh axes, the default in JAX 0.12.2, the partitioner aborts when it
    # regroups axes of sizes like 2 and 3. As an option of one compilation, this comes too late.
    "--xla_enable_hlo_sharding_v3=false",
    # It also aborts on such axes as it names those of an all-to-all's groups (JAX 0.12.2).
    "--xla_enable_rgv3_materialization=false",
)


def apply() -> None:
    """Give `FLAGS` to the XLA inside jaxlib, and to no other. The user's XLA_FLAGS override them.

    An accelerator's library has an XLA of its own, which aborts on a flag that it does not know.
    Each reads XLA_FLAGS once, so ours are there only while jaxlib reads them. It then sends them
    with each program as options, of which another XLA ignores those that it does not know.
    """
    users = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = " ".join([*FLAGS, users])
    try:
        get_compile_options(num_replicas=1, num_partitions=1)
    finally:
        os.environ["XLA_FLAGS"] = users
