"""A pytest plugin: run the kernels with AVX2 alone, and also compile each for arm64, which cannot run here."""

from llvmlite import binding

from coremill.engines.interpreter.kernels import jit

AVX2 = jit.Target(jit.host().triple, "haswell", "+avx2,+f16c,+fma")
ARM = jit.Target("arm64-apple-macosx", "apple-m1", "")
compile_for_host = jit.Routine.__init__


def compile_for_both(routine, write, kinds):
    with jit._compiling:
        code, machine = jit.Code(len(kinds), ARM), ARM.machine()
        write(code, *code.arguments)
        assert b"llvm." not in machine.emit_object(code.optimized(machine))
    compile_for_host(routine, write, kinds)


binding.initialize_all_targets()
binding.initialize_all_asmprinters()
jit.host, jit.Routine.__init__ = lambda: AVX2, compile_for_both
