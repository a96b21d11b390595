"""Task files for lm-evaluation-harness, over data that is made here."""

import json
import random

import lm_eval
import yaml
from lm_eval.tasks import TaskManager

_PLACES = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima", "Spain": "Madrid",
    "Kenya": "Nairobi", "Canada": "Ottawa", "Poland": "Warsaw", "Norway": "Oslo", "Cuba": "Havana", "Greece": "Athens",
    "Ireland": "Dublin", "Chile": "Santiago", "Iceland": "Reykjavík", "Mongolia": "Ulaanbaatar",
}  # fmt: skip
_PEOPLE = ["A retired teacher", "My neighbour's son", "The old sailor", "Her cousin", "One of the nurses", "Our guide"]
_PLANS = ["saved up all year to visit", "once wrote a long book about", "has never stopped talking about"]
_ENDINGS = ["took the night train to", "finally booked a small room in", "spent a rainy week walking around"]


def _metrics(**aggregations):
    return [
        {"metric": name, "aggregation": how, "higher_is_better": how == "mean"} for name, how in aggregations.items()
    ]


_CHOICE = {"output_type": "multiple_choice", "doc_to_target": "label", "metric_list": _metrics(acc="mean")}
TASKS = {
    # Like HellaSwag: each choice is a phrase.
    "endings": {**_CHOICE, "doc_to_text": "story", "doc_to_choice": "endings"},
    # Like MMLU: each choice is a letter, and all questions begin with the same examples.
    "letters": {
        **_CHOICE,
        "description": "Questions about geography.\n\n",
        "doc_to_text": "{{question}}\n{% for c in cities %}{{'ABCD'[loop.index0]}}. {{c}}\n{% endfor %}Answer:",
        "doc_to_choice": list("ABCD"),
        "num_fewshot": 3,
        "fewshot_config": {"sampler": "first_n"},
    },
    # Like TriviaQA, with examples that are drawn for each question.
    "answers": {
        "output_type": "generate_until",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_target": "city",
        "num_fewshot": 2,
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "filter_list": [{"name": "trimmed", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": _metrics(exact_match="mean"),
    },
    # Like WikiText.
    "passages": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "passage",
        "metric_list": _metrics(word_perplexity="weighted_perplexity", bits_per_byte="bits_per_byte"),
    },
}


def _row(draw):
    country = draw.choice(list(_PLACES))
    cities = draw.sample([city for city in _PLACES.values() if city != _PLACES[country]], 3)
    cities.insert(label := draw.randrange(4), _PLACES[country])
    story = (
        f"{draw.choice(_PEOPLE)} {draw.choice(_PLANS)} the capital of {country}. In {draw.randrange(1950, 2020)} they"
    )
    endings = [f"{draw.choice(_ENDINGS)} {city}." for city in cities]
    return {
        "question": f"What is the capital of {country}?",
        "city": _PLACES[country],
        "cities": cities,
        "label": label,
        "story": story,
        "endings": endings,
        "passage": " ".join(f"{story} {ending}" for ending in endings),
    }


def written(folder, rows, **more):
    """The harness's index of `TASKS` and of `more`, each with this many rows."""
    draw = random.Random(0)
    files = {split: folder / f"{split}.jsonl" for split in ("train", "test")}
    for path, count in zip(files.values(), (8, rows), strict=True):
        path.write_text("".join(json.dumps(_row(draw)) + "\n" for _ in range(count)))
    data = {"data_files": {split: str(path) for split, path in files.items()}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "train"}
    for name, task in (TASKS | more).items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **shared, **task}))
    return TaskManager(include_path=str(folder), include_defaults=False)


def evaluated(model, manager, tasks, **options):
    return lm_eval.simple_evaluate(model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options)
