"""The two single-package contracts at the real models' sizes. The weights are holes in a file, never read."""

import json
import math

import torch
import transformers

import coremill
from benchmarks.speech import PLAPRE_PICO
from benchmarks.support.checkpoints import QWEN3_1_7B, tensor_shapes
from coremill.builder.reading import locate_checkpoint
from coremill.conversion.job import Job


def drafted(folder, model_class, config, layout, parameters):
    config.save_pretrained(folder)
    header, end = {}, 0
    for name, shape in tensor_shapes(model_class, config).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    assert end == 2 * parameters
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return (
        Job(*locate_checkpoint(folder, None), coremill.ConvertOptions(layout=layout))
        .outline()
        .bundle.programs
    )


def declared(variables):
    return [(variable.name, variable.type.dtype.text, variable.type.shape) for variable in variables]


def test_embeds_at_the_size_of_qwen3_asr(tmp_path):
    config = transformers.Qwen3ASRConfig(
        text_config={**QWEN3_1_7B, "model_type": "qwen3"}, audio_config={"output_dim": 2048}
    )
    programs = drafted(
        tmp_path, transformers.Qwen3ASRForConditionalGeneration, config, "embeds", 2_038_052_480
    )
    (decoder,), (encoder,) = (
        programs[f"{name}.mlpackage"].functions.values() for name in ("decoder", "audio")
    )
    assert declared(decoder.inputs) == [
        ("inputs_embeds", "fp16", (1, 1, 2048)),
        ("position_ids", "int32", (1,)),
        ("causal_mask", "fp16", (1, 1, 1, 512)),
        ("current_pos", "int32", (1,)),
        ("update_mask", "fp16", (1, 1, 512, 1)),
    ]
    assert declared(decoder.outputs) == [(f"logits{number}", "fp16", (1, 1, 9496)) for number in range(1, 17)]
    assert declared(decoder.states) == [("model_model_kv_cache_0", "fp16", (56, 8, 512, 128))]
    assert [port.type.shape for port in encoder.inputs + encoder.outputs] == [
        (8, 1, 128, 100),
        (1, 1, 1, 104),
        (1, 104, 2048),
    ]


def test_plapre_at_the_size_of_pico(tmp_path):
    torch.save(torch.nn.Linear(128, 576).state_dict(), tmp_path / "speaker_proj.pt")
    programs = drafted(
        tmp_path,
        transformers.LlamaForCausalLM,
        transformers.LlamaConfig(**PLAPRE_PICO),
        "plapre",
        118_185_408,
    )
    assert list(programs) == ["PlaprePico.mlpackage"]
    (function,) = programs["PlaprePico.mlpackage"].functions.values()
    assert declared(function.inputs) == [
        ("input_ids", "int32", (1, 1)),
        ("causal_mask", "fp16", (1, 1, 1, 512)),
        ("cos", "fp16", (1, 1, 1, 64)),
        ("sin", "fp16", (1, 1, 1, 64)),
        ("update_mask", "fp16", (1, 1, 512, 1)),
        ("speaker_embedding", "fp16", (1, 128)),
        ("is_speaker_step", "fp16", (1,)),
    ]
    assert declared(function.outputs) == [("logits", "fp16", (1, 1, 20802))]
    states = [(f"{side}_cache_{layer}", "fp16", (1, 3, 512, 64)) for side in "kv" for layer in range(30)]
    assert declared(function.states) == states
    assert "slice_update" not in {op.type for op in function.operations}
