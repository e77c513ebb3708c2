"""A thin layer over llvmlite: values with operators, loops, and compilation for this processor."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import binding, ir

from coremill.utils.threads import once

BYTE, SHORT, INT, WORD = (ir.IntType(bits) for bits in (8, 16, 32, 64))
HALF, FLOAT = ir.HalfType(), ir.FloatType()
Vector = ir.VectorType

_ARRAY_DATA_OFFSET = object.__basicsize__  # where numpy's C interface keeps an array's address
_compiling = threading.Lock()


@dataclass(frozen=True)
class Target:
    """A processor to compile for, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def is_arm(self) -> bool:
        """Whether it is arm64."""
        return self.triple.startswith(("arm64", "aarch64"))

    def has(self, *features: str) -> bool:
        """Return whether it has all of these features."""
        return {f"+{name}" for name in features} <= set(self.features.split(","))

    @property
    def is_supported(self) -> bool:
        """Whether the kernels can run on it."""
        return self.is_arm or self.has("avx2", "f16c", "fma")

    @property
    def is_wide(self) -> bool:
        """Whether it has AVX-512's 32 registers of 16 floats."""
        return self.has("avx512f", "avx512bw", "avx512vl")

    def machine(self) -> Any:
        """Return LLVM's target machine."""
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)


@once
def host() -> Target:
    """Return this machine's processor."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every arm64 system
        features = ""
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Value | float], Value]:
    def apply(left: Value, right: Value | float) -> Value:
        emit = getattr(left.code.builder, on_floats if left.is_float else on_integers)
        return Value(left.code, emit(left.ir, left.code.value(right, left.type).ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Value | float], Value]:
    def apply(left: Value, right: Value | float) -> Value:
        emit = left.code.builder.fcmp_ordered if left.is_float else left.code.builder.icmp_signed
        return Value(left.code, emit(symbol, left.ir, left.code.value(right, left.type).ir))

    return apply


class Value:
    """A number or a vector at run time. An address is a 64-bit integer."""

    def __init__(self, code: Code, value: Any) -> None:
        self.code = code
        self.ir = value
        self.type = value.type
        self.is_float = getattr(self.type, "element", self.type) in (HALF, FLOAT)

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __floordiv__, __truediv__ = _operator("udiv"), _operator("", "fdiv")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __gt__, equals = _comparison("<"), _comparison(">"), _comparison("==")

    def to(self, conversion: str, type: Any) -> Value:
        """Convert with an LLVM instruction such as `fpext` or `bitcast`."""
        return Value(self.code, getattr(self.code.builder, conversion)(self.ir, type))

    def pointer(self, type: Any) -> Any:
        """Return this address as an LLVM pointer to `type`."""
        return self.code.builder.inttoptr(self.ir, type.as_pointer())

    def load(self, type: Any = WORD) -> Value:
        """Load a `type` from this address."""
        return Value(self.code, self.code.builder.load(self.pointer(type), align=1))

    def words(self, count: int) -> list[Value]:
        """Load `count` 64-bit words from this address."""
        return [(self + 8 * n).load() for n in range(count)]

    def store(self, value: Value) -> None:
        """Store `value` at this address."""
        self.code.builder.store(value.ir, self.pointer(value.type), align=1)

    def choose(self, if_true: Value, if_false: Value) -> Value:
        """Select between two values by this condition."""
        return Value(self.code, self.code.builder.select(self.ir, if_true.ir, if_false.ir))

    def at_most(self, limit: Value) -> Value:
        """Return the smaller of this and `limit`."""
        return (self < limit).choose(self, limit)

    def at_least(self, limit: Value) -> Value:
        """Return the larger of this and `limit`."""
        return (self > limit).choose(self, limit)

    def shuffle(self, lanes: Sequence[int], then: Value | None = None) -> Value:
        """Pick lanes. Those past this vector's end come from `then`, or are zero."""
        second = then or self.code.value(0, self.type)
        mask = ir.Constant(Vector(INT, len(lanes)), list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, second.ir, mask))

    def splat(self, count: int) -> Value:
        """Repeat this number across `count` lanes."""
        return self.to("bitcast", Vector(self.type, 1)).shuffle([0] * count)

    def sum(self) -> Value:
        """Add up all lanes."""
        return self.fold(Value.__add__)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into one number."""
        total = self
        while (half := total.type.count // 2) > 0:
            total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return total.to("bitcast", self.type.element)

    def plus_product(self, left: Value, right: Value) -> Value:
        """Return this plus `left * right`, as a fused multiply-add."""
        return self.code.call(f"llvm.fma.v{self.type.count}f32", self.type, left, right, self)

    def array_data(self) -> Value:
        """Return the address of the data of the numpy array at this address."""
        return (self + _ARRAY_DATA_OFFSET).load()


def joined(parts: Sequence[Value]) -> Value:
    """Concatenate vectors of one type. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.type.count), second)


class Cell:
    """A variable, which the optimiser keeps in a register."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        with self._code.builder.goto_entry_block():
            self._slot = self._code.builder.alloca(initial.type)
        self.set(initial)

    def get(self) -> Value:
        """Read the variable."""
        return Value(self._code, self._code.builder.load(self._slot))

    def set(self, value: Value) -> None:
        """Write the variable."""
        self._code.builder.store(value.ir, self._slot)


class Code:
    """One routine in the making. It takes 64-bit words and returns nothing."""

    def __init__(self, argument_count: int, target: Target) -> None:
        self.target = target
        self._module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [WORD] * argument_count)
        function = ir.Function(self._module, signature, "routine")
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self.arguments = [Value(self, argument) for argument in function.args]

    def value(self, number: Value | float | list[int], type: Any = WORD) -> Value:
        """Return a constant of `type`, repeated across a vector's lanes. A `Value` passes through."""
        if isinstance(number, Value):
            return number
        is_repeated = isinstance(type, Vector) and not isinstance(number, list)
        return Value(self, ir.Constant(type, [number] * type.count if is_repeated else number))

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        """Call one of LLVM's intrinsics."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return Value(self, self.builder.call(function, [argument.ir for argument in arguments]))

    def call_address(self, address: Value, *arguments: Value) -> None:
        """Call the function at `address`."""
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        self.builder.call(address.pointer(signature), [argument.ir for argument in arguments])

    def prefetch(self, address: Value, cache_level: int = 1) -> None:
        """Prefetch the cache line at `address`."""
        for_reading, keep, data = (self.value(number, INT) for number in (0, 4 - cache_level, 1))
        pointer = Value(self, address.pointer(BYTE))
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, keep, data)

    def scratch(self, byte_count: Value) -> Value:
        """Allocate stack memory that lasts until the routine returns."""
        memory = self.builder.alloca(BYTE, byte_count.ir)
        memory.align = 64
        return Value(self, self.builder.ptrtoint(memory, WORD))

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Emit the block as the body of an `if`."""
        with self.builder.if_then(condition.ir):
            yield

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit the block as the body of a `while`."""
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Emit the block as a loop over `range(start, stop, step)`, and yield its index."""
        counter = Cell(self.value(start))
        with self.while_(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def optimized(self, machine: Any) -> Any:
        """End the routine, and return its optimised LLVM module."""
        self.builder.ret_void()
        self._module.triple = self.target.triple
        self._module.data_layout = str(machine.target_data)
        module = binding.parse_assembly(str(self._module), binding.create_context())
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return module


class Routine:
    """Machine code for what `write(code, *arguments)` emits. In `kinds`, "a" is a numpy array and "i" an integer.

    A routine checks nothing: its caller answers for every array's type, size and contiguity.
    """

    def __init__(self, write: Callable[..., None], kinds: str) -> None:
        with _compiling:
            code, machine = Code(len(kinds), host()), host().machine()
            write(code, *code.arguments)
            self._engine = binding.create_mcjit_compiler(code.optimized(machine), machine)
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address("routine")
        types = [ctypes.py_object if kind == "a" else ctypes.c_int64 for kind in kinds]
        self.call = ctypes.CFUNCTYPE(None, *types)(self.address)
