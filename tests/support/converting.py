"""Convert with the defaults and check the result, or without those that cost time or exactness."""

import coremill
from tests.support.commands import run


def convert_plain(model, output, **options):
    """As `coremill.convert`, but it compresses, shares, calibrates and measures only what `options` ask for."""
    plain = {"self_test": False, "measure": False, "calibrate": False}
    if options.get("max_size") is None:
        plain["embedding_bits"] = 16
        if not any(options.get(name) for name in ("lut", "bits", "int8")):
            plain["int8"] = False
    if options.get("cache") == "io" and isinstance(options.get("context"), int):
        plain["ring"] = False
    return coremill.convert(model, output, **(plain | options))


def assert_ready_to_ship(source, output, bits, forced=()):
    """A default bundle has layers of `bits`, and passes `verify`, `doctor` and `lint --strict` but for `forced`."""
    summary = coremill.convert(source, output)
    assert summary.bits_per_weight.get("body", 16) == bits and (summary.loss is None) == (bits == 16)
    for command in (["verify"], ["doctor"], ["lint", "--strict", *(f"--ignore={rule}" for rule in forced)]):
        finished = run(*command, output)
        assert finished.status == 0, finished.out + finished.err
