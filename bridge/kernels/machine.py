"""Compiles LLVM IR for this processor, and loads the machine code into this process."""

import ctypes
import functools
from collections.abc import Callable

import llvmlite
from llvmlite import binding, ir

from bridge.kernels.code import Raw


@functools.cache
def _processor() -> tuple[str, str]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # LLVM would give each load of an unrolled tile a pointer of its own, and run out of registers.
    binding.set_option("", "-disable-lsr")
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:
        # LLVM cannot list them on every system, and then goes by the processor's name.
        features = ""
    return binding.get_host_cpu_name(), features


def identity() -> str:
    """All that machine code depends on, apart from its IR."""
    return " ".join([llvmlite.__version__, binding.get_process_triple(), *_processor()])


def lanes() -> int:
    """How many floats the kernels treat as one register. LLVM splits them for narrower ones."""
    return 16 if "+avx512f" in _processor()[1].split(",") else 8


def _target() -> Raw:
    name, features = _processor()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(name, features, opt=2, jit=True)


def compile_object(write: Callable[[Raw], None]) -> bytes:
    """An object file with what `write` adds to a module."""
    source, target = ir.Module(), _target()
    source.triple, source.data_layout = target.triple, str(target.target_data)
    write(source)
    module = binding.parse_assembly(str(source))
    module.verify()
    # The loops are written as they should run. LLVM's usual passes would double the time, for
    # code that is no faster.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, binding.create_pass_builder(target, options))
    return bytes(target.emit_object(module))


def load_object(data: bytes) -> Callable[[str], int]:
    """Gives the address of each of its symbols. The code stays until the process ends."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target())
    engine.add_object_file(binding.ObjectFileRef.from_data(data))
    engine.finalize_object()
    # Threads may still be running it while the interpreter frees its objects at exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    address_of: Callable[[str], int] = engine.get_global_value_address
    return address_of


def export(name: str, address: int) -> None:
    """Let the objects that are loaded later call a function by this name."""
    binding.add_symbol(name, address)
