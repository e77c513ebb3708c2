"""Qwen3-0.6B's true shape, with no weights, and SmolLM2 with its real ones."""

import pytest
import transformers

import coremill
from benchmarks.support.checkpoints import random_tensor, tensor_shapes
from coremill.builder.checkpoint import Checkpoint, Config, Weights
from coremill.builder.checkpoint.weights import by_plain_name
from coremill.builder.graph import WeightStore
from coremill.builder.layouts.bundle import BundleBuilder
from coremill.formats.manifest import Source
from coremill.formats.mil import DataType
from coremill.pipelines.text.build import anemll, qwen
from coremill.utils.hub import Location
from tests.support.checkpoints import reference_logits
from tests.support.commands import run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close

FOX = "The quick brown fox jumps over the lazy"


@pytest.mark.slow
def test_the_ports_at_qwen3s_true_shape(tmp_path):
    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    )
    config.save_pretrained(tmp_path)
    shapes = tensor_shapes(transformers.Qwen3ForCausalLM, config)
    weights = Weights(by_plain_name({name: random_tensor(name, s) for name, s in shapes.items()}, ""), "")
    network = qwen.read_qwen3(Checkpoint(Location(tmp_path), Config.read(tmp_path / "config.json"), weights))
    draft = BundleBuilder(network, Source("Qwen/Qwen3-0.6B", "qwen3"), 512, WeightStore(DataType.FP16))
    anemll.lay_out(draft, coremill.ConvertOptions(chunks=1))

    def chunk(tokens):
        return [
            f"hidden_states fp16 [1, {tokens}, 1024]",
            f"position_ids int32 [{tokens}]",
            f"causal_mask fp16 [1, 1, {tokens}, 512]",
            "current_pos int32 [1]",
            "model_model_kv_cache_0 fp16 [56, 8, 512, 128]",
            "output_hidden_states fp16 [1, 1, 1024]",
        ]

    pieces = [f"logits{number} fp16 [1, 1, 9496]" for number in range(1, 17)]
    assert {
        (path, name): [
            f"{port.name} {port.type}" for port in (*function.inputs, *function.states, *function.outputs)
        ]
        for path, program in draft.programs.items()
        for name, function in program.functions.items()
    } == {
        ("qwen_embeddings.mlpackage", "main"): ["input_ids int32 [1, ?]", "hidden_states fp16 [1, ?, 1024]"],
        ("qwen_FFN_PF_chunk_01of01.mlpackage", "infer"): chunk(1),
        ("qwen_FFN_PF_chunk_01of01.mlpackage", "prefill"): chunk(64),
        ("qwen_lm_head.mlpackage", "main"): ["hidden_states fp16 [1, 1, 1024]", *pieces],
    }
    flexible = draft.programs["qwen_embeddings.mlpackage"].functions["main"].flexible["input_ids"]
    assert (flexible.default, flexible.enumerated) == ((1, 1), ((1, 1), (1, 64)))


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_in_three_chunks(smollm2, tmp_path):
    name, model, tokenizer = smollm2
    convert_plain(name, tmp_path / "out", layout="anemll", chunks=3)
    ids = tokenizer.encode(FOX)
    expected = reference_logits(model, ids)
    assert_close(coremill.load(tmp_path / "out").logits(ids, 3), expected[3:])
    finished = run(
        "generate", tmp_path / "out", "--raw", "--prompt", FOX, "--top", 5, "--expect", " dog", "--json"
    )
    assert (finished.status, finished.json["tokens"]) == (0, [expected[-1].argmax()])
