"""Tiny random vision-language models, saved as a hub would hold them."""

import string

import torch
import transformers as tf
from PIL import Image

from genexp.models.tiny import tiny_config, tiny_tokenizer
from tests.support.models import lively

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {**_SIZES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_VISION = {**_SIZES, "image_size": 32, "patch_size": 8}
_SQUARE = {"height": 32, "width": 32}
_WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *string.ascii_lowercase,
    *(f"##{c}" for c in string.ascii_lowercase),
]
_WORDPIECE_IDS = {"vocab_size": len(_WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def wordpiece_tokenizer():
    return tf.BertTokenizer(vocab={word: number for number, word in enumerate(_WORDS)})


def _blip():
    config = tf.BlipConfig(text_config={**_TEXT, **_WORDPIECE_IDS, "sep_token_id": 3}, vision_config=_VISION)
    processor = tf.BlipProcessor(tf.BlipImageProcessorPil(size=_SQUARE), wordpiece_tokenizer())
    return tf.BlipForConditionalGeneration(config), processor


def _git():
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_SQUARE)
    config = tf.GitConfig(vision_config=_VISION, **_TEXT, **_WORDPIECE_IDS)
    return tf.GitForCausalLM(config), tf.GitProcessor(images, wordpiece_tokenizer())


def _vit_gpt2():
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(tf.ViTConfig(**_VISION), tiny_config(n_embd=32))
    config.decoder_start_token_id = config.pad_token_id = 256
    return tf.VisionEncoderDecoderModel(config), tf.ViTImageProcessorPil(size=_SQUARE), tiny_tokenizer()


def _llava():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<image>"]})
    tokenizer.chat_template = None
    text = tf.LlamaConfig(**_SIZES, vocab_size=len(tokenizer), bos_token_id=256, eos_token_id=256)
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    config = tf.LlavaConfig(vision_config=tf.CLIPVisionConfig(**_VISION), text_config=text, image_token_index=image_id)
    images = tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_SQUARE)
    processor = tf.LlavaProcessor(
        images, tokenizer, patch_size=8, vision_feature_select_strategy="default", num_additional_image_tokens=1
    )
    model = tf.LlavaForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [image_id]
    return model, processor


VISION_MODELS = {"blip": _blip, "git": _git, "vit_gpt2": _vit_gpt2, "llava": _llava}


def save_vision_model(name, folder):
    torch.manual_seed(0)
    model, *processors = VISION_MODELS[name]()
    for each in (lively(model), *processors):
        each.save_pretrained(folder)
    return folder


def captioned_images(folder, count):
    rows = []
    for number in range(count):
        pixels = torch.randint(256, (4, 5, 3), generator=torch.Generator().manual_seed(number), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).resize((50, 40)).save(folder / f"{number}.png")
        rows.append({"image": str(folder / f"{number}.png"), "captions": ["a " + "cat " * number, "one dog"]})
    return rows
