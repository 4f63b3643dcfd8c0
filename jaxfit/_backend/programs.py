"""Compiled programs. One runs a kernel on each of a call's chunks, however many there are."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from threading import RLock
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend import cache
from jaxfit._backend.devices import jax_settings
from jaxfit._backend.routines import ROUTINE_OPTIONS, for_accelerator, once, routine, subroutine
from jaxfit._backend.sums import Tiling
from jaxfit._backend.tracing import explaining

# Tracing holds the GIL and compiling does not. By taking turns, threads overlap the two.
_TRACING = RLock()
GPU_OPTIONS = {
    # No atomic sums, and no choosing of kernels by timing them: a fit repeats bit for bit.
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_triton_gemm": False,  # untimed, Triton has no kernel for some float64 products
}


class Function(Protocol):
    """A model of one curve, or of one point if it is ``pointwise``. Equal ones share a program."""

    @property
    def pointwise(self) -> bool:
        """Whether each value depends on its own point alone."""

    @property
    def calls_lapack(self) -> bool:
        """Whether it factorises or solves with a matrix."""

    @property
    def reversible(self) -> bool:
        """Whether it is pointwise, and can be differentiated in reverse mode."""

    def __call__(self, constants: Sequence[Array], x: Any, params: Sequence[Array]) -> Array: ...


class Layout(NamedTuple):
    """The fixed shape that a program is compiled for."""

    width: int  # rows per chunk
    lanes: int  # curves per chunk
    chunks: int  # the most that one call takes
    tiling: Tiling  # how the rows are walked
    accelerated: bool = False  # for a GPU: a call is one chunk, with its lanes first


class Demands(NamedTuple):
    """What a kernel needs of its layout."""

    exact: bool = False  # the model must see its curve unpadded
    whole: bool = False  # one tile must hold every point
    heavy: bool = False  # it works on matrices of rows, and few curves reach it
    depth: int = 1  # numbers held per point, if that is many
    points_squared: bool = False  # it holds a matrix of points by points
    alone: bool = False  # on a CPU its curves must go one at a time
    derivatives: int = 0  # of each point, which a GPU holds for a whole tile
    few: bool = False  # a curve costs it so much that a CPU's chunk should hold only a few
    uneven: bool = False  # its curves' steps differ so in number that a CPU's lanes would be idle


class Kernel(Protocol):
    """Work on one chunk. It must be hashable: equal kernels share a program."""

    def __hash__(self) -> int: ...

    @property
    def demands(self) -> Demands: ...

    def __call__(
        self, function: Function, tiling: Tiling, constants: Sequence, common: Any, chunk: Any
    ) -> tuple[Any, Array | None]:
        """Give a tree of ``(..., C)`` arrays, and an ``(N, C)`` one or None."""


class Program(NamedTuple):
    """``call(constants, common, block, chunks)`` gives a table of results, and one of points.

    On a GPU it is ``call(constants, common, chunk)``, with the lanes first in the chunk's columns.
    """

    call: Callable
    unpack: Callable[[np.ndarray], Any]  # from a table's rows back to the kernel's tree
    rows: int  # of the table, which has a column for each curve
    point_dtype: Any  # None if the kernel has no output per point
    memory: int  # the bytes of its arguments, results and work space


def block_function(kernel: Kernel, function: Function, layout: Layout, seen: dict) -> Callable:
    """The function that a program compiles. Tracing it notes the output's structure in ``seen``."""

    def tabulate(constants: Sequence, common: Any, chunk: Any) -> tuple[Array, Any]:
        per_curve, per_point = kernel(function, layout.tiling, constants, common, chunk)
        leaves, seen["tree"] = jax.tree.flatten(per_curve)
        seen["shapes"] = [leaf.shape[:-1] for leaf in leaves]
        # One table is one transfer, where a dozen arrays would each cost a call.
        rows = [leaf.reshape(-1, layout.lanes).astype(chunk.dtype) for leaf in leaves]
        return jnp.concatenate(rows), per_point

    def run_one(constants: Sequence, common: Any, chunk: Any) -> tuple[Array, Any]:
        # A GPU's points stay last in memory: XLA takes these transposes as changes of layout.
        columns = jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), chunk.columns)
        table, points = tabulate(constants, common, chunk._replace(columns=columns))
        return table, None if points is None else points.T

    def run(constants: Sequence, common: Any, block: Any, chunks: Array) -> tuple[Array, Any]:
        # Traced once, for the shapes and the loop alike.
        first = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), block)
        work = partial(tabulate, constants, common)
        closed, shapes = jax.make_jaxpr(work, return_shape=True)(first)
        most = len(block.length)

        def visit(index: Array, outputs: tuple) -> tuple:
            chunk = [lax.dynamic_index_in_dim(a, index, 0, False) for a in jax.tree.leaves(block)]
            rows, *points = once(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *chunk))
            table = lax.dynamic_update_slice_in_dim(outputs[0], rows, index * layout.lanes, 1)
            pairs = zip(outputs[1:], points, strict=True)
            return table, *(lax.dynamic_update_index_in_dim(*pair, index, 0) for pair in pairs)

        rows, *points = jax.tree.leaves(shapes)
        empty = [jnp.zeros((len(rows), most * layout.lanes), rows.dtype)]
        empty += [jnp.zeros((most, *each.shape), each.dtype) for each in points]
        # XLA takes apart a loop whose body has work for several threads, unless that is one call.
        table, *points = lax.fori_loop(0, chunks, subroutine(visit), tuple(empty))
        return table, points[0] if points else None

    if layout.accelerated:
        return for_accelerator(run_one)
    return routine(run) if layout.tiling.compiled_whole else run


@lru_cache(maxsize=256, typed=True)
def program(
    kernel: Kernel,
    function: Function,
    layout: Layout,
    device: Any,
    tree: Any,
    shapes: tuple,
    x64: bool,
) -> Program:
    """Compile for arguments with this structure and these shapes and types."""

    def lower() -> tuple[Any, dict]:
        seen: dict[str, Any] = {}
        arguments = tree.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)
        # Some of a model's faults show only now, when it is differentiated.
        with _TRACING, jax.default_device(device), explaining("The model"):
            lowered = jax.jit(block_function(kernel, function, layout, seen)).lower(*arguments)
        points = lowered.out_info[1]
        return lowered, seen | {"points": points and points.dtype}

    options = compiler_options(device, layout.tiling)
    with jax_settings(x64):
        made_from = kernel, function, layout, tree, shapes
        compiled, seen = cache.compiled(lower, device, options, *made_from)
    edges = np.cumsum([0, *map(prod, seen["shapes"])]).tolist()
    pieces = list(zip(edges, edges[1:], seen["shapes"], strict=False))

    def unpack(table: np.ndarray) -> Any:
        curves = table.shape[1]
        leaves = [
            table[a:b].reshape(*shape, curves) if shape else table[a] for a, b, shape in pieces
        ]
        return seen["tree"].unflatten(leaves)

    return Program(compiled, unpack, edges[-1], seen["points"], memory_of(compiled))


def memory_of(compiled: Any) -> int:
    """The bytes that a compiled program needs."""
    needs = compiled.memory_analysis()
    return needs.argument_size_in_bytes + needs.output_size_in_bytes + needs.temp_size_in_bytes


def compiler_options(device: Any, tiling: Tiling) -> dict[str, Any]:
    """XLA's options for a program on this device."""
    if device.platform != "cpu":
        return GPU_OPTIONS if device.platform == "gpu" else {}
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if tiling.compiled_whole:
        options |= ROUTINE_OPTIONS
    return options
