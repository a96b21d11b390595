"""Schemas, and the share of each of a field's options by its definition, from transformers."""

import json

import torch

from tests.support import reference as expected

BOOLEAN = {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def shares(model, tokenizer, answer, key, options):
    """Of the first field with this key. Each option is put in the answer, and read up to its last character.

    If some option's last token holds the next character too, all are read up to that one.
    """
    start = answer.text.index(f'"{key}":') + len(key) + 3
    start += len(answer.text[start:]) - len(answer.text[start:].lstrip())
    end, splits = json.JSONDecoder().raw_decode(answer.text, start)[1], []
    space = " " if answer.prompt.endswith("[assistant]") else ""  # as the tiny models' template writes an answer
    for option in options:
        before = answer.prompt + space + answer.text[:start] + json.dumps(option, ensure_ascii=False)
        encoded = tokenizer(before + answer.text[end:], add_special_tokens=False, return_offsets_mapping=True)
        starts = [at - len(before) for at, _ in encoded.offset_mapping]
        splits.append(list(zip(encoded.input_ids, starts, strict=True)))
    more = any(all(at != 0 for _, at in split) for split in splits)
    totals = [sum(expected.logprobs(model, [token for token, at in split if at < more])) for split in splits]
    return dict(zip(options, torch.tensor(totals).softmax(0).tolist(), strict=True))


def check(answer, path, wanted, tolerance=0.006):
    row = answer.fields.loc[path]
    listed = dict(row["options"])
    assert abs(row["probability"] - wanted[row["value"]]) < tolerance
    assert all(abs(listed.get(option, 0) - share) < tolerance for option, share in wanted.items())
