"""A GPU's schedule on a machine that has none, and XLA's real compiler for two of NVIDIA's cards.

Compiling needs the ``cuda`` extra, but no card and no driver. Nothing here runs on a GPU.
"""

import re
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from math import prod
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental import topologies

from jaxfit._backend import devices, programs
from jaxfit._backend.devices import jax_settings
from jaxfit.batch import gpu, resident

# From NVIDIA's specifications, as XLA's own descriptions of these cards give them.
_CARDS = {
    "H100": ("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 3352, 50, 228),
    "A100": ("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 2039, 40, 164),
}
CARDS = tuple(_CARDS)
FREE_MEMORY = 59 * 2**30  # the three quarters of such a card that JAX takes


@cache
def card(name):
    title, major, cores, units, gigahertz, gigabytes_a_second, cache_mib, shared_kib = _CARDS[name]
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    description = f"""
        platform_name: "CUDA"  device_description_str: "{title}"
        runtime_version {{ major: 12 minor: 9 }}  dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} feature_extension: {features} }}
          core_count: {cores}  fpus_per_core: {units}  clock_rate_ghz: {gigahertz}
          device_memory_size: {79 * 2**30}  memory_bandwidth: {gigabytes_a_second * 10**9}
          l2_cache_size: {cache_mib * 2**20}  shared_memory_per_core: {shared_kib * 2**10}
          shared_memory_per_block: 49152  shared_memory_per_block_optin: {(shared_kib - 1) * 2**10}
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        }}"""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return topology.devices[0]


class Compiled(NamedTuple):
    """What XLA and ptxas made of a function."""

    card: str
    hlo: str  # after optimisation
    memory: int


def compile_for(name, jitted, arguments, options=None, **static):
    """``arguments`` is a tuple of trees, of arrays or of their shapes."""
    mesh = jax.sharding.Mesh(np.array([card(name)]), "card")
    there = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=there), arguments
    )
    # A program from JAX's cache would not be compiled, and would leave no dump.
    with tempfile.TemporaryDirectory() as folder, _setting("jax_enable_compilation_cache", False):
        lowered = jitted.lower(*shapes, **static)
        compiled = lowered.compile({**(options or {}), "xla_dump_to": folder})
        hlo = next(Path(folder).glob("*gpu_after_optimizations.txt")).read_text()
    return Compiled(name, hlo, programs.memory_of(compiled))


@contextmanager
def _setting(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


@dataclass
class Call:
    """One call of a program."""

    kernel: object
    layout: object
    memory: int
    compiled: list[Compiled]


@dataclass
class Log:
    calls: list[Call]
    sent: int = 0  # bytes from the host to the devices


class Stopped(Exception):
    """Raised in place of running a program, where only compiling was asked for."""


@contextmanager
def gpu_schedule(cards=(), free_memory=FREE_MEMORY, run=True):
    """Run a GPU's schedule and programs on the CPU, and give a ``Log`` of them.

    Each program is also compiled for the ``cards``, and then its memory is what they would need.
    Without ``run``, the first program that would be called raises ``Stopped``.
    """
    log, make_program, send, gather = Log([]), programs.program, resident.send, resident.gather

    def program(kernel, function, layout, device, *signature):
        compiled = _compile_program(cards, kernel, function, layout, *signature) if cards else []
        here = make_program(kernel, function, layout, device, *signature) if run else None
        memory = max(each.memory for each in compiled or [here])

        def call(*arguments):
            log.calls.append(Call(kernel, layout, memory, compiled))
            if not run:
                raise Stopped
            return here.call(*arguments)

        return (here or programs.Program(*[None] * 5))._replace(call=call, memory=memory)

    def counted_send(tree, device):
        log.sent += sum(a.nbytes for a in jax.tree.leaves(tree) if not isinstance(a, jax.Array))
        return send(tree, device)

    def compiled_gather(*arguments, **static):
        leaves, tree = jax.tree.flatten(arguments)
        for name in cards:
            _compile_gather(name, tree, tuple((a.shape, a.dtype) for a in leaves), **static)
        return gather(*arguments, **static) if run else None

    replacements = [
        (devices, "is_accelerator", lambda device: True),
        (devices, "free_memory", lambda device: free_memory),
        (programs, "program", program),
        (resident, "send", counted_send),
        (resident, "gather", compiled_gather),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        stack.enter_context(patch.dict(gpu._compiled, clear=True))
        yield log


@lru_cache(maxsize=256, typed=True)
def _compile_program(cards, kernel, function, layout, tree, shapes, x64):
    arguments = tree.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    jitted = jax.jit(programs.block_function(kernel, function, layout, {}))
    with jax_settings(x64):
        return [
            compile_for(
                name, jitted, arguments, programs.compiler_options(card(name), layout.tiling)
            )
            for name in cards
        ]


@cache
def _compile_gather(name, tree, shapes, _gather=resident.gather, **static):
    arguments = tree.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)
    return compile_for(name, _gather, arguments, **static)


class Traffic(NamedTuple):
    """For one trip of a loop. Bytes are whole operands and results, so they are an upper bound."""

    launches: int  # kernels and copies, less those of the loops within
    bytes: int
    test: int  # further launches that find whether to go round again
    within: list["Traffic"]


_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{\n(?P<body>(?:  .*\n)*)", re.M)
_INSTRUCTION = re.compile(
    r"%(?P<name>\S+) = (?P<shape>\(.*?\)|\S+) "
    r"(?P<operation>[\w-]+)\((?P<operands>.*?)\)(?P<rest>.*)"
)


def traffic(hlo):
    """The launches and bytes of a compiled program, with those of each loop ``within`` it."""
    computations = list(_COMPUTATION.finditer(hlo))
    bodies = {each["name"]: each["body"] for each in computations}

    def sizes(shape):
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
        return [int(bits or 8) // 8 * prod(map(int, re.findall(r"\d+", n))) for bits, n in arrays]

    def count(name, test=0):
        results, launches, moved, loops = {}, 0, 0, []
        for line in _INSTRUCTION.finditer(bodies[name]):
            results[line["name"]] = sizes(line["shape"])
            called = [n for n in re.findall(r"%([\w.-]+)", line["rest"]) if n in bodies]
            if line["operation"] == "while":
                condition, body = called
                loops.append(count(body, count(condition).launches))
            elif line["operation"] in ("call", "conditional"):
                dearest = max(map(count, called), key=lambda branch: branch[:2])
                launches, moved = launches + dearest.launches, moved + dearest.bytes
                loops += dearest.within
            elif line["operation"] not in _NO_LAUNCH:
                launches += 1
                moved += sum(results[line["name"]])
                for operand, part in set(re.findall(r"%([\w.-]+)(?:#(\d+))?", line["operands"])):
                    moved += results[operand][int(part)] if part else sum(results[operand])
        return Traffic(launches, moved, test, loops)

    return count(next(each["name"] for each in computations if each["entry"]))
