"""Expected values, from transformers itself."""

import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"


def greedy(model, ids, count, **options):
    """The ids that `generate` picks, and the raw log-probabilities at each step."""
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences[0, len(ids) :].tolist(), torch.cat(output.logits).double().log_softmax(-1)


def rows(model, ids):
    """The log-probabilities after each id, from one forward pass with no cache."""
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].double().log_softmax(-1)


def logprobs(model, ids):
    """Of each id but the first."""
    return [row[token].item() for row, token in zip(rows(model, ids), ids[1:], strict=False)]


def ids_of(result):
    return [token.id for token in result.tokens]


def logprobs_of(result):
    return [token.logprob for token in result.tokens]


def beam_search(model, ids, beams, max_tokens, *, min_tokens=0, ends=None, **options):
    """The ids of each answer that `generate` finds, with any end token, and their scores."""
    output = model.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids), dtype=torch.long),
        num_beams=beams,
        num_return_sequences=beams,
        max_new_tokens=max_tokens,
        min_new_tokens=min_tokens,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
        **({"eos_token_id": ends} if ends else {}),
        **options,
    )
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    found = [row[len(ids) :][:length] for row, length in zip(output.sequences.tolist(), lengths, strict=True)]
    return found, output.sequences_scores.tolist()


def beams_of(gen):
    """In the form that `beam_search` gives."""
    found = [ids_of(beam) + ([beam.end_token.id] if beam.end_token else []) for beam in gen.beams]
    return found, [beam.score for beam in gen.beams]
