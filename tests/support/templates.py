"""The real chat templates in llama.cpp's source archive, and how each family's models write a thought."""

from functools import cache

import tokenizers
import transformers

from nbkit.engines.llamacpp.convert import llama_cpp_source

_THINK = ("<think>", "</think>", "")
_HARMONY = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "")
_MUSE = (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", "")
_INKLING_ANSWER = ("<|end_message|><|message_model|><|content_text|>", "<|end_message|>")
# What comes before the thought, between it and the answer, and after the answer: as llama.cpp's parsers expect them.
REASONING = {
    "Apertus-8B-Instruct": ("<|inner_prefix|>", "<|inner_suffix|>", ""),
    "Apriel-1.6-15b-Thinker-fixed": ("", "\n[BEGIN FINAL RESPONSE]\n", ""),
    "unsloth-Apriel-1.5": ("", "\n[BEGIN FINAL RESPONSE]\n", "\n[END FINAL RESPONSE]"),
    "ByteDance-Seed-OSS": ("<seed:think>", "</seed:think>", ""),
    "Cohere2MoE": ("<|START_THINKING|>", "<|END_THINKING|><|START_TEXT|>", "<|END_TEXT|>"),
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": (
        "<|START_THINKING|>",
        "<|END_THINKING|><|START_RESPONSE|>",
        "<|END_RESPONSE|>",
    ),
    "IFM-K2-Horizon": ("<ifm|think>", "</ifm|think>", ""),
    "Kimi-K3": (
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
        "<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    "MiniMax-M3": ("<mm:think>", "</mm:think>", ""),
    "Qwen3-ASR": ("", "<asr_text>", ""),
    "google-gemma-4-31B-it": ("<|channel>thought\n", "<channel|>", ""),
    "ibm-granite-granite-3.3-2B-Instruct": ("<think>", "</think><response>", "</response>"),
    "llm-jp-llm-jp-4.1-8b-thinking": _HARMONY,
    "openai-gpt-oss-120b": _HARMONY,
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", "[/THINK]", ""),
    "muse-glimmer": _MUSE,
    "muse-spark": _MUSE,
    "tencent-Hy3": ("<think:opensource>", "</think:opensource>", ""),
    "thinkingmachines-Inkling": ("<|content_thinking|>", *_INKLING_ANSWER),
    "thinkingmachines-Inkling-2-Small": ("<|message_model|><|content_thinking|>", *_INKLING_ANSWER),
    "upstage-Solar-Open-100B": ("<|think|>", "<|end|><|begin|>assistant<|content|>", ""),
    **dict.fromkeys(
        """Bielik-11B-v3.0-Instruct GLM-4.6 GLM-4.7-Flash HuggingFaceTB-SmolLM3-3B Kimi-K2-Thinking LFM2.5-8B-A1B
        LFM2.5-VL LFM3 MiniMax-M2 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 NVIDIA-Nemotron-Nano-v2 Qwen-QwQ-32B
        Qwen-Qwen3-0.6B Qwen3.5-4B Reka-Edge Spark2.5 StepFun3.5-Flash deepseek-ai-DeepSeek-R1-Distill-Llama-8B
        deepseek-ai-DeepSeek-R1-Distill-Qwen-32B deepseek-ai-DeepSeek-V3.1 deepseek-ai-DeepSeek-V3.2
        deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731 inclusionai-ling-3.0-flash llama-cpp-deepseek-r1
        llama-cpp-rwkv-world openbmb-MiniCPM5-1B poolside-Laguna-S-2.1 poolside-Laguna-XS-2.1
        poolside-Laguna-XS.2""".split(),  # noqa: SIM905
        _THINK,
    ),
}


@cache
def templates():
    return {path.stem: path.read_text() for path in sorted((llama_cpp_source() / "models/templates").glob("*.jinja"))}


def byte_tokenizer(template=None, special=()):
    """One token for each byte, and for each of `special`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer
