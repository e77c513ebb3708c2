"""Pictures in a conversation."""

import torch

import coremill
from coremill.pipelines.vision.run import pictures
from tests.support.chats import image_part, user
from tests.support.commands import run
from tests.support.converting import convert_plain
from tests.support.parity import assert_close
from tests.support.vision import IMAGE, noise, qwen_processor, save_tiny_idefics


def with_two_images(first, second):
    question, answer = {"type": "text", "text": "And?"}, [{"type": "text", "text": "Noise."}]
    return [user([first, question]), {"role": "assistant", "content": answer}, user([question, second])]


def test_several_images_give_transformers_logits_in_a_grid_model(tiny_qwen, qwen_bundle):
    images, bundle = [noise(96, 64), noise(64, 128, 1)], coremill.load(qwen_bundle)
    bundle.generate(with_two_images(image_part(images[0]), image_part(noise(64, 128, 2))), max_tokens=2)
    messages = with_two_images(image_part(images[0]), {"type": "image", "image": images[1]})
    ids, reply = torch.tensor([bundle.encode(messages)]), bundle.stream(messages, max_tokens=1)
    with torch.no_grad():
        inputs = qwen_processor()(images, return_tensors="pt")
        expected = tiny_qwen[1](ids, mm_token_type_ids=(ids == IMAGE).int(), use_cache=False, **inputs)
    assert_close(reply.first_logits[None], expected.logits[0, -1:].numpy())
    assert 0 < reply.result().cached_tokens <= (ids[0] == IMAGE).nonzero()[6]  # up to the image that differs


def test_several_images_give_transformers_ids_and_logits_in_a_tile_model(tmp_path):
    model, processor = save_tiny_idefics(tmp_path / "source", do_image_splitting=False)
    bundle = coremill.load(convert_plain(tmp_path / "source", tmp_path / "bundle", context=128).path)
    images = [noise(40, 30), noise(30, 50, 1)]
    text = processor.apply_chat_template(
        with_two_images(*[{"type": "image"}] * 2), add_generation_prompt=True
    )
    inputs, messages = (
        processor(text=text, images=images, return_tensors="pt"),
        with_two_images(*map(image_part, images)),
    )
    messages[1]["content"] = "Noise."  # this template reads only lists
    assert bundle.encode(messages) == inputs.input_ids[0].tolist()
    with torch.no_grad():
        assert_close(bundle.stream(messages).first_logits[None], model(**inputs).logits[0, -1:].numpy())


def test_a_follow_up_does_not_encode_the_image_again(qwen_bundle, tmp_path, monkeypatch):
    encode, encoded = pictures.image_vectors, []
    monkeypatch.setattr(pictures, "image_vectors", lambda *given: encoded.append(1) or encode(*given))
    noise(64, 64).save(first := tmp_path / "a.png")
    noise(64, 64, 1).save(second := tmp_path / "b.png")
    said = f"What?\nWhy?\n/image {second}\nAnd?\n"
    finished = run("chat", qwen_bundle, "--image", first, "--max-tokens=2", stdin=said)
    assert (finished.status, len(encoded), finished.err.count("cached")) == (0, 2, 2)
