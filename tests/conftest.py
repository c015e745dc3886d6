"""Tests that use JAX in this process see eight CPU devices."""

import jax

jax.config.update("jax_num_cpu_devices", 8)
