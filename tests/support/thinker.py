"""A tiny model, trained here in seconds, that really thinks: its answer depends on whether it thought first."""

import torch
import transformers

from tests.support import tiny

QUESTION, THOUGHT = "the sun", "see the sun\nsee it set"
AFTER_THINKING, WITHOUT_THINKING = "two\nbee", "fee"
_TURN = "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}"
_END = "{% else %}<|message|>{{ m.content }}<|stop|>{% endif %}{% endfor %}"
# For each style: its template, and the text before a thought, after one, and before an answer that has none.
STYLES = {
    "channels": (
        _TURN + "{% if m.role == 'assistant' %}{% if m.reasoning_content %}"
        "<|channel|>analysis<|message|>{{ m.reasoning_content }}"
        "<|stop|><|start|>assistant{% endif %}<|channel|>final<|message|>{{ m.content }}</s>"
        + _END
        + "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        ("<|channel|>analysis<|message|>", "<|stop|><|start|>assistant<|channel|>final<|message|>"),
        "<|channel|>final<|message|>",
    ),
    "opened": (
        _TURN + "{% if m.role == 'assistant' %}{{ m.content }}</s>" + _END + "{% if add_generation_prompt %}"
        "<|start|>assistant{{ '<think>\\n' }}{% endif %}",
        ("", "\n</think>\n\n"),
        "\n</think>\n\n",
    ),
}


def saved_thinker(style, folder, prefix_space=False):
    template, (opening, closing), lead = STYLES[style]
    tiny.sentencepiece_tokenizer(folder)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, add_prefix_space=prefix_space)
    tokenizer.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|stop|>", "<think>", "</think>"], True)
    tokenizer.chat_template = template
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], tokenize=False, add_generation_prompt=True
    )
    thoughtful, hasty = opening + THOUGHT + closing + AFTER_THINKING, lead + WITHOUT_THINKING
    model = tiny.random_model("llama", tokenizer)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batches = [
        torch.tensor([tokenizer.encode(f"{prompt}{reply}</s>", add_special_tokens=False)])
        for reply in (thoughtful, hasty)
    ]
    for _ in range(120):
        optimizer.zero_grad()
        sum(weight * model(ids, labels=ids).loss for weight, ids in zip((8, 1), batches, strict=True)).backward()
        optimizer.step()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
