"""FP8 is read, and the formats that are not read are refused by name."""

import copy

import pytest
import torch

import coremill
from coremill.checks.verification.target import load_reference
from coremill.utils.hub import Location
from tests.support.checkpoints import edit_json, edit_tensors, random_ids, reference_logits
from tests.support.commands import assert_refused, run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close

IDS = random_ids(12)


def compressed_tensors(stored_as="float-quantized", **weights):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8, **weights}}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups}


# The config, the scale's name, its block, and its shape. No block here divides the matrices.
FP8 = {
    "tensor": ({"quant_method": "fp8"}, "weight_scale", (999, 999), ()),
    "row": ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, 999), (-1, 1)),
    "flat-row": (compressed_tensors(strategy="channel"), "weight_scale", (1, 999), (-1,)),
    "block": ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "weight_scale_inv", (32, 32), None),
    "oblong-block": (compressed_tensors(block_structure=[20, 32]), "weight_scale", (20, 32), None),
}


def store_as_fp8(folder, model, settings, scale_name, block, scale_shape, dtype=torch.float8_e4m3fn):
    """Returns a model with the weights that the files now stand for."""
    model, changed = copy.deepcopy(model), {}
    for name, weight in model.state_dict().items():
        if name.endswith("proj.weight"):
            codes, grid = torch.empty(weight.shape, dtype=dtype), []
            for strip, code_strip in zip(weight.split(block[0]), codes.split(block[0]), strict=True):
                grid.append([])
                for tile, tile_codes in zip(
                    strip.split(block[1], 1), code_strip.split(block[1], 1), strict=True
                ):
                    grid[-1].append(tile.abs().max() / 448)
                    tile_codes.copy_(tile / grid[-1][-1])
                    tile.copy_(tile_codes.float() * grid[-1][-1])
            scales, module = torch.tensor(grid), name.removesuffix("weight")
            changed[name], changed[module + "input_scale"] = codes, torch.tensor(0.5)
            changed[module + scale_name] = scales if scale_shape is None else scales.reshape(scale_shape)
    edit_tensors(folder, lambda tensors: tensors.update(changed))
    edit_json(folder / "config.json", quantization_config=settings)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype"), [*((kind, torch.float8_e4m3fn) for kind in FP8), ("row", torch.float8_e5m2)]
)
def test_fp8_is_scaled_as_it_is_read(kind, dtype, tiny_llama, llama_folder, tmp_path):
    expected = reference_logits(store_as_fp8(llama_folder, tiny_llama[1], *FP8[kind], dtype), IDS)
    convert_plain(llama_folder, tmp_path / "bundle", context=24, cache="io", precision="fp32")
    assert_close(coremill.load(tmp_path / "bundle", "portable").logits(IDS), expected, 1e-4)
    assert_close(load_reference(Location(llama_folder)).run(IDS).logits, expected, 1e-4)
    assert coremill.verify(tmp_path / "bundle").passed


def test_fp8_with_unexplained_or_missing_scales_is_refused(tiny_llama, llama_folder, tmp_path):
    store_as_fp8(llama_folder, tiny_llama[1], {"quant_method": "fp8"}, *FP8["block"][1:])
    assert_refused(run("convert", llama_folder, "-o", tmp_path / "bundle"), "weight_scale_inv", "blocks")
    edit_tensors(llama_folder, lambda tensors: {k: v for k, v in tensors.items() if "scale" not in k})
    assert_refused(run("convert", llama_folder, "-o", tmp_path / "bundle"), "float8_e4m3fn", "no scales")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "GPTQ"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "AWQ"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        (
            compressed_tensors("pack-quantized", type="int", num_bits=4),
            "compressed-tensors (pack-quantized, int4)",
        ),
        (compressed_tensors("nvfp4-pack-quantized", num_bits=4), "nvfp4"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({**compressed_tensors(), "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "hqq"}, "hqq"),
    ],
)
def test_other_schemes_are_refused_before_the_weights_are_needed(settings, name, llama_folder, tmp_path):
    edit_json(llama_folder / "config.json", quantization_config=settings)
    (llama_folder / "model.safetensors").unlink()
    assert_refused(run("convert", llama_folder, "-o", tmp_path / "bundle"), name, "bf16", "--lut")


def test_each_tensor_keeps_its_own_type_and_range(tiny_llama, llama_folder, tmp_path):
    types = [torch.bfloat16, torch.float16, torch.float32]
    edit_tensors(
        llama_folder, lambda ts: {name: t.to(types[n % 3]) for n, (name, t) in enumerate(ts.items())}
    )
    convert_plain(llama_folder, tmp_path / "bundle", context=24)
    assert_close(coremill.load(tmp_path / "bundle").logits(IDS), reference_logits(tiny_llama[1], IDS))
    edit_tensors(llama_folder, lambda tensors: tensors.update({"lm_head.weight": torch.full((277, 48), 1e5)}))
    assert_refused(
        run("convert", llama_folder, "-o", tmp_path / "large"), "lm_head.weight", "--precision fp32"
    )
