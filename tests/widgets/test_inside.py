"""The explorer's look inside a model."""

import json
import queue
import re
import threading

import numpy as np
import pytest
import torch
import transformers
from playwright.sync_api import expect

import nbkit
from nbkit.core.errors import InputError
from nbkit.engines.transformers.engine import TransformersEngine
from tests.support import seeing, tiny
from tests.support.hostile import HOSTILE
from tests.support.http_stand_ins import Scripted, chunk
from tests.support.puppet import PUPPET
from tests.support.reference import QUESTION, SMOL
from tests.widgets.test_widgets import branch

READY = ".nbkit-attention[aria-busy=false]"


def click(explorer, at):
    explorer.locator(".nbkit-text span").nth(at).click()
    expect(explorer.locator(READY)).to_be_visible()


def share(text):
    return 0 if text in ("", "<0.01%") else float(text.rstrip("%")) / 100


def near(expected):
    """As near as the page's two digits allow."""
    return pytest.approx(np.asarray(expected), rel=0.05, abs=2e-4)


def lens_shown(explorer):
    """Each layer's top token, and the picked token's probability and rank, from layer 0."""
    parts = (".nbkit-top .nbkit-token", ".nbkit-number", ".nbkit-rank")
    tops, shares, ranks = (explorer.locator(f".nbkit-layers {part}").all_text_contents()[::-1] for part in parts)
    return tops, np.array([*map(share, shares)]), np.array([int(rank.replace(",", "")) for rank in ranks])


def attention_shown(explorer, where):
    expect(explorer.locator(f"{READY} .nbkit-where")).to_have_text(where)
    pieces = explorer.locator(".nbkit-context > span > :not(.nbkit-next)")
    return np.array([*map(share, pieces.evaluate_all("spans => spans.map(span => span.title)"))])


def plain(model, ids):
    """At the last position: each layer's probabilities through the lens, and its heads' weights."""
    with torch.no_grad():
        output = model(torch.tensor([ids]), output_hidden_states=True, output_attentions=True)
        early = [model.lm_head(model.model.norm(stream[0, -1])) for stream in output.hidden_states[1:-1]]
        shares = torch.stack([*early, output.logits[0, -1]]).softmax(-1)
    return shares.numpy(), torch.stack(output.attentions)[:, 0, :, -1].numpy()


def test_a_token_shows_the_lens_and_attention_of_plain_transformers(lab):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def check_lens(before, token):
        shares, weights = plain(model, tokenizer.encode(prompt + before))
        tops, shown, ranks = lens_shown(explorer)
        own = shares[:, tokenizer.encode(token)[0]]
        assert tops == [tokenizer.decode(top).replace(" ", "␣").replace("\n", "↵") for top in shares.argmax(-1)]
        assert shown == near(own)
        assert ranks == pytest.approx(1 + (shares > own[:, None]).sum(-1), rel=0.01)
        assert explorer.locator(".nbkit-context").text_content() == prompt + before + token
        return weights

    load = f"import nbkit\nllm = nbkit.load({SMOL!r}, dtype='float32')"
    cells = [load, f"nbkit.explore(llm, llm.generate({QUESTION!r}, temperature=0, max_tokens=6))"]
    with lab.notebook("inside.ipynb", cells, height=1500) as notebook:
        notebook.run(0, 1)
        explorer, keyboard = notebook.output(1).locator(".nbkit-explorer"), notebook.page.keyboard
        click(explorer, 3)
        weights = check_lens("The sky is", " blue")
        mean = weights[15].mean(0)
        assert attention_shown(explorer, "layer 15, mean of its heads") == near(mean)
        strongest = explorer.locator(".nbkit-context > span > *").nth(1 + int(mean[1:].argmax()))
        assert mean[0] > 2 * mean[1:].max()  # a sink, which leaves the next the full tint
        expect(strongest).to_have_css("background-color", "rgba(59, 142, 208, 0.7)")

        explorer.locator(".nbkit-layers label").nth(29 - 20).click()
        assert attention_shown(explorer, "layer 20, mean of its heads") == near(weights[20].mean(0))
        for key in ["ArrowUp", "ArrowUp", "Tab", "ArrowRight", "ArrowRight", "ArrowRight"]:
            keyboard.press(key)
        assert attention_shown(explorer, "layer 22, head 2") == near(weights[22, 2])
        explorer.locator(".nbkit-head", has_text="7").click()
        assert attention_shown(explorer, "layer 22, head 7") == near(weights[22, 7])

        for key in ["Escape", "End", "ArrowLeft", "ArrowLeft", "Home"]:  # only the last of them counts
            keyboard.press(key)
        expect(explorer.locator(".nbkit-next")).to_have_text("The")
        assert attention_shown(explorer, "layer 22, head 7") == near(check_lens("", "The")[22, 7])

        branch(explorer, 1, " sea is green")
        expect(explorer.locator(".nbkit-inside")).to_be_hidden()
        click(explorer, 3)
        assert attention_shown(explorer, "layer 22, head 7") == near(check_lens("The sea is", " green")[22, 7])
        saved = str(notebook.save().cells[1].outputs)
    assert ("Branch 1" in saved, "Inside the model" in saved, "widget" in saved) == (True, False, False)


def test_variants_images_and_layers_without_attention(lab, tmp_path):
    hybrid, recurrent = (str(tiny.saved_model(family, tmp_path / family)) for family in ("hybrid", "recurrent"))
    (vision := tmp_path / "vision").mkdir()
    seeing.saved_model("idefics3", vision)
    hostile, options = " ".join(HOSTILE[:4]), {"max_tokens": 3, "min_tokens": 3, "temperature": 0}
    setup = f"""import nbkit
from tests.support.seeing import circle
def explored(llm, prompt, **more):
    return nbkit.explore(llm, llm.generate(prompt, **{options!r}, **more))
def changed(llm):
    return llm.with_steering(nbkit.Direction(vector=[1, -1] * 32, layer=0), strength=3).without_heads([(1, 0)])"""
    cells = [
        setup,
        f"hybrid = nbkit.load({hybrid!r})\nexplored(changed(hybrid), {hostile!r})",
        f"explored(nbkit.load({recurrent!r}, n_seq_max=1), 'one two')",
        f"explored(nbkit.load({str(vision)!r}), 'What?', images=circle('red'))",
        f"{PUPPET}\nexplored(llm, 'x')",
        "hybrid.close()",
    ]
    with lab.notebook("kinds.ipynb", cells, height=4500) as notebook:
        notebook.run(*range(5))
        explorer = notebook.output(1).locator(".nbkit-explorer")
        expect(explorer.locator(".nbkit-ending")).to_contain_text(re.compile("steered at layer 0 × 3.*without head"))
        click(explorer, 2)
        with nbkit.load(hybrid) as llm:
            variant = llm.with_steering(nbkit.Direction(vector=[1, -1] * 32, layer=0), strength=3)
            gen = (variant := variant.without_heads([(1, 0)])).generate(hostile, **options)
            weights, lens = variant.attention(gen).weights[1, :, -2, :-1].mean(0), variant.lens(gen)
            assert weights != near(llm.attention(gen).weights[1, :, -2, :-1].mean(0))
        assert attention_shown(explorer, "layer 1, mean of its heads") == near(weights)
        assert lens_shown(explorer)[1] == near(np.exp(lens.logprobs[:, -2]))
        expect(explorer.locator(".nbkit-context")).to_contain_text(HOSTILE[0])
        assert explorer.locator("#x, img, script, mjx-container").count() == 0
        explorer.locator(".nbkit-layers label").last.click()
        expect(explorer.locator(READY)).to_contain_text("Layer 0 has no attention")
        expect(explorer.locator(".nbkit-context")).to_be_hidden()
        notebook.page.keyboard.press("ArrowUp")
        expect(explorer.locator(".nbkit-context")).to_be_visible()

        (stateful := notebook.output(2)).locator(".nbkit-text span").nth(1).click()
        expect(stateful.locator(".nbkit-inside")).to_be_visible()
        expect(stateful.locator(".nbkit-inside")).to_have_js_property("open", False)  # it has room for one cache
        stateful.get_by_text("Inside the model").press("Enter")
        expect(stateful.locator(READY)).to_contain_text("has no attention heads")
        assert lens_shown(stateful)[2][-1] == 1

        click(sighted := notebook.output(3), 0)
        with nbkit.load(vision) as llm:
            seen = llm.attention(llm.generate("What?", images=seeing.circle("red"), **options))
        weights, in_image = seen.weights[1, :, -4].mean(0), np.array(seen.tokens) == "[media]"
        assert attention_shown(sighted, "layer 1, mean of its heads").sum() == near(1)
        expect(image := sighted.locator(".nbkit-medium")).to_have_text(f"image, {in_image.sum()} tokens")
        assert share(image.get_attribute("title")) == near(weights[in_image].sum())

        (other := notebook.output(4)).locator(".nbkit-text span").nth(1).click()
        expect(other.locator(".nbkit-remark")).to_contain_text(re.compile("cannot look inside.*llama_cpp or mlx"))
        expect(other.locator(".nbkit-rows button").first).to_be_enabled()

        notebook.run(5)
        explorer.locator(".nbkit-text span").nth(1).click()
        expect(explorer.get_by_role("status")).to_contain_text("has been closed")
        expect(explorer.locator(".nbkit-inside")).to_be_hidden()


def test_a_server_is_told_which_engines_have_an_explorer():
    with Scripted([chunk("Hello"), Scripted.STALL]).serving() as url, nbkit.load(url) as served:
        next(served.stream("Hi"))
        with pytest.raises(InputError, match="transformers, llama_cpp and mlx do both"):
            nbkit.explore(served, served.last)


class Page:
    """Stands in for the browser, to see what the kernel sends and computes."""

    def __init__(self, llm, gen, monkeypatch):
        from nbkit.widgets.explorer import Explorer

        self.sent = queue.Queue()
        monkeypatch.setattr(Explorer, "send", lambda _, message: self.sent.put(message))
        self.explorer = nbkit.explore(llm, gen)

    def ask(self, kind, at, **more):
        self.explorer._receive(None, {"type": kind, "branch": 0, "at": at, **more}, [])

    def look(self, at, parts=("lens", "attention"), layer=None):
        self.ask("inside", at, parts=parts, layer=layer, head=None)

    def alternatives(self, at):
        self.ask("lab", at, settings=self.explorer._settings)

    def until(self, last):
        """The messages up to one of this type or part, or a problem."""
        messages = [{}]
        while last not in messages[-1].values() and "problem" not in messages[-1]:
            messages.append(self.sent.get(timeout=60))
        return [message for message in messages[1:] if message["type"] != "reply"]


@pytest.fixture
def long(tmp_path):
    with nbkit.load(tiny.saved_model("llama", tmp_path), n_batch=32) as llm:
        yield llm, llm.generate([3 + number % 200 for number in range(480)], max_tokens=8, min_tokens=8, seed=0)


def test_a_look_leaves_the_cached_prefix_and_sends_little(long, monkeypatch):
    page, fed, feed = Page(*long, monkeypatch), [], TransformersEngine.feed
    page.look(7)
    page.until("attention")
    monkeypatch.setattr(
        TransformersEngine, "feed", lambda self, feeds: fed.extend(feeds[0].tokens) or feed(self, feeds)
    )
    page.alternatives(6)
    page.until("lab")
    page.look(6)
    messages = page.until("attention")
    assert len(fed) == 3  # one token each for the alternatives, the lens and the attention
    assert (len(messages[-1]["weights"]), len(json.dumps(messages)) < 10_000) == (400, True)
    page.look(6, ["attention"], layer=0)
    assert (page.until("attention")[-1]["layer"], len(fed)) == (0, 3)
    page.explorer.close()
    assert long[0].branch(long[1], 5, 7).profile.cached_tokens == 480 + 4


def test_a_look_that_is_no_longer_wanted_stops_and_is_not_sent(long, monkeypatch):
    page, feed, starts = Page(*long, monkeypatch), TransformersEngine.feed, []
    began, go_on = threading.Event(), threading.Event()

    def stalling(self, feeds):
        if feeds[0].capture and feeds[0].capture.length > 100:
            starts.append(feeds[0].capture.length)
            began.set()
            go_on.wait(60)
        return feed(self, feeds)

    monkeypatch.setattr(TransformersEngine, "feed", stalling)
    page.look(1)
    assert began.wait(60)
    page.alternatives(2)
    go_on.set()
    assert [message["type"] for message in page.until("lab")] == ["lab"]
    page.look(2)
    assert [(message["part"], message["at"]) for message in page.until("attention")] == [("lens", 2), ("attention", 2)]
    assert starts.count(481) == 1  # of sixteen chunks
    page.explorer.close()


def test_a_refused_model_gets_a_line_and_keeps_its_alternatives(long, monkeypatch):
    unembed = TransformersEngine.unembed
    monkeypatch.setattr(TransformersEngine, "unembed", lambda *given: [2 * row for row in unembed(*given)])
    page = Page(*long, monkeypatch)
    page.look(1)
    assert "does not give the model's own logits" in page.until("attention")[-1]["problem"]
    page.alternatives(1)
    assert any(row["own"] for row in page.until("lab")[-1]["rows"])
    page.explorer.close()
