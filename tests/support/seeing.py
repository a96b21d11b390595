"""Drawn pictures, tiny random models that take images or sound, and what transformers itself makes of them."""

import torch
import transformers
from PIL import Image, ImageDraw

from tests.support import tiny

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOUR = "What colour is the circle?"
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}
_EYE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}MARK{% endif %}{% endfor %}{% endif %}\n"
    "{% endfor %}[assistant]"
)


def circle(colour, box=(156, 92, 356, 292), size=(512, 384)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse(box, fill=colour)
    return image


def inputs_for(processor, parts, **options):
    """One user turn of texts, images and arrays of sound, as the processor prepares it."""
    kinds = ["text" if isinstance(p, str) else "image" if isinstance(p, Image.Image) else "audio" for p in parts]
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    media = {
        name: found
        for name, kind in [("images", "image"), ("audio", "audio")]
        if (found := [part[kind] for part in content if kind in part])
    }
    return processor(text=text, return_tensors="pt", **media, **options)


def greedy(model, inputs, count):
    """The ids that `generate` picks, and their logprobs."""
    output = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    ids = output.sequences[0, inputs["input_ids"].shape[1] :]
    return ids.tolist(), torch.cat(output.logits).double().log_softmax(-1)[range(len(ids)), ids].tolist()


def saved_model(family, folder):
    """Returns the model and its processor, which are also saved in `folder`."""
    config, processor = globals()[f"_{family}"](folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForMultimodalLM.from_config(config, dtype=torch.float32).eval()
        for name, weight in model.named_parameters():
            if "proj" in name and ("modal" in name or "merger" in name):
                torch.nn.init.normal_(weight, std=0.3)  # or the image would hardly matter
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def _idefics3(_):
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    config.text_config.update(_TEXT)
    config.vision_config.update(_EYE)
    return config, transformers.Idefics3Processor.from_pretrained(SMOLVLM)


def _tokenizer(folder, spaced=True, **special):
    tiny.sentencepiece_tokenizer(folder)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(
        folder, add_bos_token=True, add_prefix_space=spaced, extra_special_tokens=special
    )
    return tokenizer, {**_TEXT, "vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def _llava(folder):
    tokenizer, text = _tokenizer(folder, image_token="<image>")
    eye = {**_EYE, "model_type": "clip_vision_model", "image_size": 56, "patch_size": 14}
    config = transformers.LlavaConfig(
        text_config={**text, "model_type": "llama"},
        vision_config=eye,
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    return config, transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56),
        tokenizer,
        patch_size=14,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template=_TEMPLATE.replace("MARK", "<image>"),
    )


def _gemma3(folder):
    tokenizer, text = _tokenizer(folder, spaced=False, image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    config = transformers.Gemma3Config(
        text_config={**text, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config={**_EYE, "image_size": 56, "patch_size": 14},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )
    return config, transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56}),
        tokenizer,
        image_seq_length=4,
        chat_template=_TEMPLATE.replace("MARK", "<boi>"),
    )


def gemma_tokenizer(folder):
    marks = {f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")}
    tokenizer, text = _tokenizer(folder, spaced=False, **marks)
    tokenizer.pad_token = tokenizer.unk_token
    return tokenizer, text


def _gemma4(folder):
    tokenizer, text = gemma_tokenizer(folder)
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=_TEMPLATE.replace("MARK", "<{{ p.type }}>"),
    )
    text |= {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer), "global_head_dim": 32}
    text |= {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
    return transformers.Gemma4Config(
        text_config={**text, "hidden_size_per_layer_input": 8, "use_bidirectional_attention": "vision"},
        vision_config={**_EYE, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64},
        audio_config={"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32},
        image_token_id=tokenizer.image_token_id,
        audio_token_id=tokenizer.audio_token_id,
        video_token_id=processor.video_token_id,
    ), processor


def _qwen2_vl(folder):
    marks = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "start_token": "<s1>", "end_token": "<e1>"}
    tokenizer, text = _tokenizer(folder, **marks)
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
    config = transformers.Qwen2VLConfig(
        text_config={**text, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        vision_start_token_id=tokenizer.start_token_id,
        vision_end_token_id=tokenizer.end_token_id,
    )
    return config, transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=168 * 168),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=_TEMPLATE.replace("MARK", "<s1><|image_pad|><e1>"),
    )


def _qwen2_audio(folder):
    marks = {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
    tokenizer, text = _tokenizer(folder, **marks)
    config = transformers.Qwen2AudioConfig(
        text_config={**text, "model_type": "qwen2"},
        audio_config={"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32},
        audio_token_index=tokenizer.audio_token_id,
    )
    return config, transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(feature_size=128),
        tokenizer,
        chat_template=_TEMPLATE.replace("MARK", "<|audio_bos|><|AUDIO|><|audio_eos|>"),
    )
