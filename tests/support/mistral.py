"""Tiny random Mistral models with a real tekken.json, cut short. It needs mistral-common, which brings that file."""

import json
from importlib.resources import files

import torch
import transformers
from tokenizers import Regex, pre_tokenizers
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

_SIZE = 6000
_SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32}
_TEXT = {**_SHAPE, "num_key_value_heads": 2, "vocab_size": _SIZE, "initializer_range": 0.2, "sliding_window": None}


def saved_model(folder, *, converted, sees=False):
    """With `converted` there is a tokenizer.json too, which splits words wrongly, as some published ones do."""
    folder.mkdir()
    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_text("utf-8"))
    tekken["vocab"] = tekken["vocab"][:_SIZE]
    tekken["config"] |= {"default_vocab_size": _SIZE, "num_vocab_tokens": _SIZE}
    tekken["image"]["max_image_size"] = 64
    (folder / "tekken.json").write_text(json.dumps(tekken))
    if converted:
        tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"))
        tokenizer.add_bos_token = True
        tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(r"\w+|\W"), "isolated")
        tokenizer.save_pretrained(folder)
    text = transformers.MistralConfig(**_TEXT, max_position_embeddings=512)
    torch.manual_seed(0)
    if sees:
        eye = {**_SHAPE, "model_type": "pixtral", "image_size": 64, "patch_size": 16}
        config = transformers.Mistral3Config(text_config=text, vision_config=eye, spatial_merge_size=1)
        model = transformers.Mistral3ForConditionalGeneration(config)
        images = transformers.PixtralImageProcessor(size={"longest_edge": 64})
        transformers.PixtralProcessor(images, tokenizer, chat_template=tokenizer.chat_template).save_pretrained(folder)
    else:
        model = transformers.MistralForCausalLM(text)
    model.save_pretrained(folder)
    return model.eval()
