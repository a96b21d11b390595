"""What every family must do on every engine that takes it: agree with transformers' uncached forward pass."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch

import nbkit
from nbkit.models.base import client_of
from tests.support import families, reference
from tests.support.families import SHORT_CONTEXT, WINDOW
from tests.support.reference import ids_of, logprobs_of

TOLERANCES = {"transformers": 0.001, "llama_cpp": 0.02, "mlx": 0.001, "onnx": 0.001}
CHUNK = 16
GREEDY = {"temperature": 0, "min_tokens": 6, "max_tokens": 6}
END = 2
_WORDS = ("one", "see the", "a bee", "sun", "two fee")


def text(words):
    return " ".join(_WORDS[index * index % 7 % 5] for index in range(words))


def prompt(length, first=30):
    return list(range(first, first + length))


def counted(llm):
    """A list that gets the tokens of each call that the scheduler makes of the model's engine."""
    engine, calls, inside = client_of(llm).runner()._owner.call(lambda scheduler: scheduler.engine), [], []

    def watch(name, tokens):
        def watched(*arguments):
            calls.extend([] if inside else [tokens(*arguments)])
            inside.append(name)
            try:
                return getattr(type(engine), name)(engine, *arguments)
            finally:
                inside.pop()

        setattr(engine, name, watched)

    watch("feed", lambda feeds: [token for feed in feeds for token in feed.tokens])
    watch("feed_tree", lambda feed, tree: [*feed.tokens, *tree.tokens])
    return calls


@dataclass
class Pair:
    """One model, on an engine and in transformers."""

    llm: Any
    model: Any
    folder: Any

    def close_to(self, values):
        return pytest.approx(values, abs=TOLERANCES[self.llm.info.backend])

    def rows(self, ids):
        """After each id, as from a pass that ends with it. Under LongRoPE, a longer pass would give other numbers."""
        rows = reference.rows(self.model, ids)
        rows[:SHORT_CONTEXT] = reference.rows(self.model, ids[:SHORT_CONTEXT])
        return rows

    def check_greedy(self, answer):
        rows = self.rows(answer.prompt_ids + ids_of(answer)[:-1])[len(answer.prompt_ids) - 1 :]
        rows[:, END] = -torch.inf  # as min_tokens has it
        assert logprobs_of(answer) == self.close_to(rows[range(len(rows)), ids_of(answer)].tolist())
        assert logprobs_of(answer) == self.close_to(rows.max(-1).values.tolist())

    def check_scores(self, scores):
        assert logprobs_of(scores)[1:] == self.close_to(reference.logprobs(self.model, ids_of(scores)))

    def check_choices(self, question, choices):
        answer = self.llm.generate(question, choices=choices, temperature=0)
        start, totals = answer.prompt_ids, []
        for choice in choices:
            ids = self.llm.tokenize(f"a{choice}")[len(self.llm.tokenize("a")) :]
            first, whole = reference.rows(self.model, start)[-1], reference.rows(self.model, start + ids)
            totals.append(first[ids[0]] + whole[range(len(start), len(whole)), [*ids[1:], END]].sum())
        got = torch.tensor([answer.choice_probs[choice] for choice in choices], dtype=torch.double).log()
        assert got.tolist() == self.close_to(torch.stack(totals).log_softmax(0).tolist())


def paired(backend, family, folder, changes=None, **options):
    families.save(family, folder, for_llama_cpp=backend == "llama_cpp", **(changes or {}))
    # transformers' default attention leaves out Gemma 2's cap on the scores. The other engines have it.
    attention = {} if backend == "transformers" else {"attn_implementation": "eager"}
    model = families.auto_class(family).from_pretrained(folder, dtype=torch.float32, **attention)
    llm = nbkit.load(folder, backend=backend, task="generate", dtype="float32", n_batch=CHUNK, **options)
    return Pair(llm, model, folder)


def pairs(backend, names):
    """A fixture with each of these families in turn."""

    @pytest.fixture(scope="class", params=names)
    @staticmethod
    def pair(request, tmp_path_factory):
        # llama.cpp goes by the folder's name in places, so this one names no family.
        made = paired(backend, request.param, tmp_path_factory.mktemp("model"))
        with made.llm:
            yield made

    return pair


class Agrees:
    def test_scores_over_several_chunks_and_past_the_window(self, pair):
        scores = pair.llm.score(text(44))
        assert len(scores.tokens) > max(3 * WINDOW, 4 * CHUNK)
        pair.check_scores(scores)

    def test_greedy_decoding(self, pair):
        for length in (WINDOW - 3, SHORT_CONTEXT - 3):
            pair.check_greedy(pair.llm.generate(prompt(length, first=length), **GREEDY))

    def test_a_batch_of_unequal_prompts(self, pair):
        prompts = [prompt(length, first=length) for length in (5, 9, WINDOW - 2, SHORT_CONTEXT - 2, 50, 60)]
        prompts += [prompts[-1][:45] + prompt(4), prompts[-1][:7] + prompt(4)]
        for stream in [pair.llm.stream(each, **GREEDY) for each in prompts]:
            pair.check_greedy(stream.result())

    def test_requests_that_share_a_prefix(self, pair):
        answers = [pair.llm.generate(prompt(length, first=100), **GREEDY) for length in (17, 18, 66, 68, 19)]
        for answer in answers:
            pair.check_greedy(answer)
        kinds = set(getattr(pair.model.config.get_text_config(), "layer_types", None) or ())
        recurrent = bool(kinds - {"full_attention", "sliding_attention"})
        assert answers[1].profile.cached_tokens == (0 if recurrent else CHUNK)

    def test_choices(self, pair):
        pair.check_choices(text(30), [" one two", " the sun", " a bee"])
        pair.check_choices("one", [" the", " the sun", " the sun set", " the bee", " a", " see" * (CHUNK + 1)])

    def test_forced_tokens_across_the_window(self, pair):
        answer = pair.llm.generate(prompt(WINDOW - 9), regex="(thebeeseea(sun|one)s?(two|set)){6}", temperature=0)
        rows = pair.rows(answer.prompt_ids + ids_of(answer)[:-1])[len(answer.prompt_ids) - 1 :]
        assert len(answer.prompt_ids) + len(answer.tokens) > SHORT_CONTEXT
        assert logprobs_of(answer) == pair.close_to(rows[range(len(rows)), ids_of(answer)].tolist())


class RescalesAlike:
    """LongRoPE's boundary, by each way of coming to it."""

    def test_scores_on_either_side(self, pair):
        scored = [pair.llm.score("one" + " the" * count) for count in range(SHORT_CONTEXT - 5, SHORT_CONTEXT + 1)]
        assert {SHORT_CONTEXT, SHORT_CONTEXT + 1} <= {len(scores.tokens) for scores in scored}
        for scores in scored:
            pair.check_scores(scores)

    def test_prompts_on_either_side(self, pair):
        for length in (SHORT_CONTEXT, SHORT_CONTEXT + 1, SHORT_CONTEXT - 1):
            pair.check_greedy(pair.llm.generate(prompt(length), **GREEDY))

    def test_a_long_prefix_is_reused(self, pair):
        answers = [pair.llm.generate(prompt(length, first=7), **GREEDY) for length in (70, 72)]
        assert answers[1].profile.cached_tokens > SHORT_CONTEXT

    def test_a_choice_that_crosses_and_one_that_does_not(self, pair):
        empty = len(pair.llm.generate("the", max_tokens=1).prompt_ids)
        question = "the" + " the" * (SHORT_CONTEXT - 2 - empty)
        assert len(pair.llm.generate(question, max_tokens=1).prompt_ids) == SHORT_CONTEXT - 2
        pair.check_choices(question, [" the the the", " a", " a a a"])

    def test_drafting_across(self, pair):
        token = prompt(1)
        answer = pair.llm.generate(token * (SHORT_CONTEXT - 6), accept=token[0].__eq__, draft=True, max_tokens=14)
        rows = pair.rows(token * (SHORT_CONTEXT + 7))[-14:]
        assert logprobs_of(answer) == pair.close_to(rows[:, token[0]].tolist())
        assert (answer.profile.guessed_tokens > 1, answer.notes) == (True, ())

    def test_a_branch_from_before_it(self, pair):
        answer = pair.llm.generate(prompt(SHORT_CONTEXT - 3), **GREEDY)
        pair.check_greedy(pair.llm.branch(answer, 1, ids_of(answer)[1]))

    def test_sequences_with_a_context_each(self, pair):
        options = {"backend": pair.llm.info.backend, "dtype": "float32", "n_seq_max": 3, "n_ctx": 100}
        with nbkit.load(pair.folder, **options) as llm:
            for stream in [llm.stream(prompt(length), **GREEDY) for length in (60, SHORT_CONTEXT - 2, 10)]:
                pair.check_greedy(stream.result())
