"""LoRA adapters with random weights, made by peft, which also gives the expected values."""

import warnings

import peft
import torch
import transformers

from tests.support import reference

TEXT = "the sun set one two thread see the bee a sunset"


def base_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_adapter(base, folder, *, seed=0, spread=0.05, saving=None, **settings):
    """`base` is a folder or a model. Every weight that training could change is changed."""
    model = base if isinstance(base, torch.nn.Module) else base_model(base)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear", **settings})
    with torch.random.fork_rng(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        tuned = peft.get_peft_model(model, config)
        for weight in tuned.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=spread)
        tuned.save_pretrained(folder, **saving or {})
    return folder


def with_peft(base, *adapters, scale=1.0, merge=True):
    """The base with each adapter merged into it in turn."""
    model = base if isinstance(base, torch.nn.Module) else base_model(base)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for adapter in adapters:
            model = peft.PeftModel.from_pretrained(model, adapter)
            for layer in model.modules():
                if isinstance(layer, peft.tuners.lora.LoraLayer):
                    layer.scaling["default"] *= scale
            model = model.merge_and_unload() if merge else model
    return model.eval()


def scores(llm, text=TEXT):
    return [token.logprob for token in llm.score(text).tokens if token.logprob is not None]


def gap(llm, model, tokenizer, text=TEXT):
    """The largest difference between the logprobs of nbkit's model and those of transformers'."""
    expected = reference.logprobs(model, tokenizer.encode(text))
    return max(abs(found - wanted) for found, wanted in zip(scores(llm, text), expected, strict=True))
