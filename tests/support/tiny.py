"""Tiny random-weight models of the families that cannot be downloaded."""

import io
import random

import sentencepiece
import torch
import transformers

BOS_TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant]"
_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
FAMILIES = {
    "llama": ("llama", {**_SHAPE, "rope_theta": 500.0}),
    "sliding_window": ("mistral", {**_SHAPE, "sliding_window": 24}),
    "mixed_window": ("gemma2", {**_SHAPE, "sliding_window": 24, "head_dim": 32}),
    "recurrent": ("mamba", {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8, "initializer_range": 0.5}),
    "hybrid": ("lfm2", {**_SHAPE, "layer_types": ["conv", "full_attention"]}),
    "dropout": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 512, "initializer_range": 0.2}),
}


def sentencepiece_tokenizer(folder):
    """A Llama-style tokenizer, trained here: it adds BOS and a leading space, and falls back to bytes."""
    words = ["one", "two", "thread", "throw", "thrill", "bee", "see", "fee", "sunset", "sun", "set", "the", "a"]
    choose = random.Random(0).choices
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(choose(words, k=8)) for _ in range(300)),
        model_writer=model,
        vocab_size=320,
        hard_vocab_limit=False,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.chat_template = BOS_TEMPLATE
    return tokenizer


def random_model(family, tokenizer):
    kind, shape = FAMILIES[family]
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **ids, **shape)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config)


def saved_model(family, folder):
    folder.mkdir(exist_ok=True)
    tokenizer = sentencepiece_tokenizer(folder)
    tokenizer.save_pretrained(folder)
    model = random_model(family, tokenizer)
    model.generation_config.eos_token_id = [2, 9]
    model.save_pretrained(folder)
    return folder
