"""A tiny random model that hears, against plain transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from headrace import recording, user
from headrace.media import HEARING_RATE
from headrace.media.sound import decode_sound
from headrace_worker.engine.loading.inspection.parity_check import randomise
from media.test_seeing import answers, asking, scores
from rig.sounds import sound_file, tone
from rig.tiny import tiny_decoder, tiny_tokenizer

LOW, HIGH, LONG = (
    sound_file(tone(seconds, HEARING_RATE, pitch), HEARING_RATE) for seconds, pitch in ((2, 200), (2, 900), (30.5, 440))
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("qwen2_audio"), tiny_tokenizer()
    tokenizer.add_tokens(["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], True)
    config = transformers.Qwen2AudioConfig(
        audio_config={"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32},
        text_config=tiny_decoder("qwen2", vocab_size=len(tokenizer), max_position_embeddings=1024).config.to_dict(),
        audio_token_index=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    randomise(model := transformers.Qwen2AudioForConditionalGeneration(config))
    model.to(torch.bfloat16).save_pretrained(folder)
    transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(128), tokenizer).save_pretrained(folder)
    return folder


def stretches(file):
    samples = np.frombuffer(decode_sound(file, 60), "<i2").astype(np.float32) / 32768
    samples = np.pad(samples, (0, -len(samples) % HEARING_RATE))
    return np.split(samples, range(30 * HEARING_RATE, len(samples), 30 * HEARING_RATE))


async def test_recordings_reach_the_model_as_sound_and_its_answers_are_those_of_transformers(loaded, folder):
    chats = [[LOW], [HIGH], [], [LONG, LOW]]
    with loaded(folder, batch_allow_vision=True) as engine:
        generations = [await asking(engine, *map(recording, files), "What?") for files in chats]
        found = [*map(scores, await answers(engine, *generations))]
        [resumed] = await answers(engine, replace(generations[0], so_far={0: [found[0][0][0]]}))
    assert found[0] != found[1]
    assert [delta.token for delta in resumed] == [token for token, _ in found[0][1:]]

    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.Qwen2AudioForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    for files, generation, answer in zip(chats, generations, found, strict=True):
        sounds = [stretch for file in files for stretch in stretches(file)]
        turn = user(*[{"type": "audio"}] * len(sounds), "What?")
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(text=[text], audio=sounds or None, return_tensors="pt")
        assert inputs["input_ids"][0].tolist() == generation.prompt
        tokens, logprobs = zip(*answer, strict=True)
        heard = {name: value for name, value in inputs.items() if "feature" in name}
        with torch.inference_mode():
            logits = model(input_ids=torch.tensor([[*generation.prompt, *tokens[:-1]]]), **heard).logits[0]
        assert np.allclose(logprobs, logits[-len(tokens) :].log_softmax(-1).max(-1).values, atol=1e-4)
