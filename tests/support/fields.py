"""Schemas, and the share of each of a field's options by its definition, from transformers."""

import json

import torch

from tests.support import reference as expected

BOOLEAN = {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def shares(model, tokenizer, answer, key, options):
    """Of the first field with this key. Each option is put in the answer, and read up to its last character."""
    start = answer.text.index(f'"{key}":') + len(key) + 3
    start += len(answer.text[start:]) - len(answer.text[start:].lstrip())
    end, totals = json.JSONDecoder().raw_decode(answer.text, start)[1], []
    for option in options:
        before = answer.prompt + answer.text[:start] + json.dumps(option, ensure_ascii=False)
        encoded = tokenizer(before + answer.text[end:], add_special_tokens=False, return_offsets_mapping=True)
        ids = [
            token for token, (at, _) in zip(encoded.input_ids, encoded.offset_mapping, strict=True) if at < len(before)
        ]
        totals.append(sum(expected.logprobs(model, ids)))
    return dict(zip(options, torch.tensor(totals).softmax(0).tolist(), strict=True))


def check(answer, path, wanted, tolerance=0.006):
    row = answer.fields.loc[path]
    listed = dict(row["options"])
    assert abs(row["probability"] - wanted[row["value"]]) < tolerance
    assert all(abs(listed.get(option, 0) - share) < tolerance for option, share in wanted.items())
