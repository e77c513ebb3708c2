"""Build Silero's voice detector, from the weights in the `silero-vad` 6.3 wheel (MIT, by the Silero Team)."""

from collections.abc import Mapping
from pathlib import Path

from coremill.builder.graph import Graph, Tensor, WeightStore, concat
from coremill.builder.layers.convolution import Conv1d
from coremill.builder.layers.linear import Linear
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.builder.layouts.ports import Ports
from coremill.formats.manifest import Plan, roles
from coremill.formats.manifest.recipes import DETECTOR
from coremill.formats.mil import DataType
from coremill.formats.mil.program import About
from coremill.formats.mil.weights import Part
from coremill.formats.tensors import LazyTensor
from coremill.formats.tensors.safetensors_file import open_safetensors
from coremill.transcription.detector import CONTEXT, FRAME, FRAMES, STATE_WIDTH

WEIGHTS = Path(__file__).with_name("silero_vad_16k.safetensors")
_LICENSE = Path(__file__).with_name("LICENSE.txt")
_HOP = 128  # of the STFT, whose window is two hops
_STRIDES = (1, 2, 2, 1)
_TINY = 2.0**-14  # the least normal number in fp16

Weights = Mapping[str, LazyTensor]


def _magnitudes(samples: Tensor, weights: Weights) -> Tensor:
    """Return the STFT's magnitudes, as (1, frequencies, frames, 4)."""
    pad = {"pad": [0, 0, 0, 0, 0, CONTEXT], "mode": "reflect", "constant_val": 0.0}
    padded = samples.rearranged("pad", (1, FRAMES, FRAME + 2 * CONTEXT), **pad)
    hops = padded.reshape(1, FRAMES, -1, _HOP).transpose(0, 3, 1, 2)
    basis = weights["stft_conv.weight"].read().reshape(-1, 2, _HOP).swapaxes(1, 2)
    parts = Conv1d(LazyTensor.of("stft_conv.weight", basis), part=Part.EXACT, padding=(0, 0))(hops)
    real, imaginary = parts.apply("abs").split(1, *[len(basis) // 2] * 2)
    # A soft voice's squares are below fp16's range, so both parts are first divided by the larger.
    larger = real.combine("maximum", imaginary).combine("maximum", _TINY)
    real, imaginary = real.combine("real_div", larger), imaginary.combine("real_div", larger)
    return (real * real + imaginary * imaginary).apply("sqrt") * larger


def _lstm(x: Tensor, hidden: Tensor, cell: Tensor, weights: Weights) -> tuple[list[Tensor], Tensor]:
    """Run an LSTM over (1, width, frames, 1). Returns each step's hidden state, and the last cell state."""
    admit, feed_back = (
        Linear(weights[f"lstm_cell.weight_{side}"], weights[f"lstm_cell.bias_{side}"], Part.EXACT)
        for side in ("ih", "hh")
    )
    steps = []
    for drive in admit(x).split(2, *[1] * FRAMES):
        gates = drive + feed_back(hidden)
        write, keep, _, show = gates.apply("sigmoid").split(1, *[STATE_WIDTH] * 4)
        cell = keep * cell + write * gates.slice(1, 2 * STATE_WIDTH, 3 * STATE_WIDTH).apply("tanh")
        hidden = show * cell.apply("tanh")
        steps.append(hidden)
    return steps, cell


def _function(weights: Weights) -> Ports:
    ports = Ports(Graph("main", WeightStore(DataType.FP16)), 1)

    def conv(name: str, stride: int) -> Conv1d:
        return Conv1d(weights[f"{name}.weight"], weights[f"{name}.bias"], Part.EXACT, stride)

    with ports.graph.scope(DETECTOR):
        x = _magnitudes(ports.input("samples", roles.Given("samples"), (1, FRAMES, CONTEXT + FRAME)), weights)
        for number, stride in enumerate(_STRIDES, 1):
            x = conv(f"conv{number}", stride)(x).apply("relu")
        state = ports.input("recurrent", roles.Given("recurrent"), (1, 2 * STATE_WIDTH))
        hidden, cell = state.reshape(1, -1, 1, 1).split(1, STATE_WIDTH, STATE_WIDTH)
        steps, cell = _lstm(x, hidden, cell, weights)
        speech = conv("final_conv", 1)(concat(steps, 3).apply("relu")).apply("sigmoid")
        ports.output("speech", roles.Result("speech"), speech.reshape(1, FRAMES))
        ports.output("next_recurrent", roles.Result("recurrent"), concat([steps[-1], cell], 1).reshape(1, -1))
    return ports


def add_detector(bundle: BundleBuilder) -> None:
    """Add the detector's package, plan and licence. It is always in fp16, and never compressed."""
    (call,) = bundle.add_package(f"{DETECTOR}.mlpackage", _function(open_safetensors(WEIGHTS)))
    bundle.programs[call.package].about = About("Silero VAD, converted with coremill.", "mit", "6.3")
    bundle.plans[DETECTOR] = Plan(1, (call,))
    bundle.files[f"{DETECTOR}_LICENSE"] = _LICENSE.read_bytes()
