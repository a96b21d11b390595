"""Chat templates that loop, recurse or build huge values; and real ones, which stay within the limits."""

import pytest

from nbkit import NbkitError
from nbkit.core.templates import budget
from nbkit.core.templates.chat_template import ChatTemplate
from tests.support import capped
from tests.support.scripted import saying
from tests.support.templates import byte_tokenizer, templates

TIME, VALUE, TOTAL, NUMBER = "ran for", "a value of over 4,00", "100,0.* in all", "a number of over 4,096 bits"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


def again(start, step):
    return f"{{% set n = namespace(x={start}) %}}{{% for _ in range(99) %}}{step}{{% endfor %}}{{{{ n.x }}}}"


def doubling(start, step):
    return again(start, f"{{% set n.x = {step} %}}")


EXPRESSIONS = {
    "'a' * 10**10": VALUE,
    "10**10 * [1]": VALUE,
    "[['a' * 2000] * 1000] * 1000": VALUE,
    "9 ** (9 ** 9)": NUMBER,
    "('f' * 10**6)|int(base=16)": NUMBER,
    "5|round(-999999999)": VALUE,
    "'a'|center(9999999999)": VALUE,
    "'a'.ljust(10**10)": VALUE,
    "('a'|attr('zfill'))(10**10)": VALUE,
    "('\t' * 10**5).expandtabs(10**5)": VALUE,
    "('a\n' * 10**5)|indent(10**5)": VALUE,
    "'%9999999999s' % 'a'": VALUE,
    "'%*s'|format(10**10, 'a')": VALUE,
    "'{:9999999999}'.format('a')": VALUE,
    "'{:{}}'.format('a', 10**10)": VALUE,
    "('{0}' * 10**5).format('a' * 10**5)": VALUE,
    "('a' * 10**5).replace('a', 'b' * 10**5)": VALUE,
    "('a' * 10**5)|replace(new='b' * 10**5, old='')": VALUE,
    "('a' * 10**5).translate({97: 'b' * 10**5})": VALUE,
    "('a' * 10**5).join('b' * 10**5)": VALUE,
    "range(10**5)|join('a' * 10**5)": VALUE,
    "('a' * 10**6)|wordwrap(1)": VALUE,
    "[1]|batch(10**10, 0)|list": VALUE,
    "[1]|slice(10**10)|list": TOTAL,
    "range(10**5)|map('center', 10**6)|list": TOTAL,
    "range(10**5)|list|tojson(indent=10**5)": VALUE,
    "dict.fromkeys(range(10**5), 'a' * 10**5)": VALUE,
    "'a'.encode() * 10**10": VALUE,
}
PAST_LIMITS = {
    **{f"{{{{ {expression} }}}}": limit for expression, limit in EXPRESSIONS.items()},
    LOOP: TIME,
    "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}": TIME,
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}": TIME,
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "recurses",
    "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}": "recurses",
    "{% set a = 'a' * 10**6 %}{% for _ in range(99999) %}{{ a }}{% endfor %}": VALUE,
    "{% set a = ['a' * 10**6] %}{% for _ in range(99999) %}{{ a }}{% endfor %}": TOTAL,
    "{% set a, n = 'a' * 10**6, namespace(x=0) %}"
    "{% for _ in range(99999) %}{% set n.x = namespace(a=a[1:], rest=n.x) %}{% endfor %}": TOTAL,
    "{% macro f(n) %}{{ f(n - 1, varargs, varargs) if n else varargs }}{% endmacro %}{{ f(60) }}": VALUE,
    again("'a'", "{% set n.x %}{{ n.x }}{{ n.x }}{% endset %}"): VALUE,
    doubling("'a'", "n.x + n.x"): VALUE,
    doubling("'a'", "n.x ~ n.x"): VALUE,
    doubling("'\"'", "n.x|tojson"): VALUE,
    doubling("3", "n.x * n.x"): NUMBER,
    doubling("1", "[n.x, n.x]"): VALUE,
    doubling("1", "{'a': n.x, 'b': n.x}"): VALUE,
    doubling("1", "dict(a=n.x, b=n.x)"): VALUE,
    doubling("1", "cycler(n.x, n.x).items"): VALUE,
    "{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}": "nested deeper",
    "{% for a in [1] %}" * 30 + "{% endfor %}" * 30: "nested deeper",
    "{{ a }}" * 100_000: "over 500,000 characters",
}


@pytest.fixture(scope="module")
def outcomes():
    asked = {source: f"saying(chat_template={source!r}).llm().generate('hi')" for source in PAST_LIMITS}
    return capped.outcomes("from tests.support.scripted import saying", asked)


@pytest.mark.parametrize("source", PAST_LIMITS, ids=lambda source: source[:110])
def test_a_template_past_a_limit_is_refused_under_a_memory_cap(outcomes, source):
    assert capped.is_refusal(outcomes[source], PAST_LIMITS[source]), outcomes[source]


@pytest.mark.parametrize("when", ["true", "messages|length > 1", "enable_thinking"])
def test_a_template_that_loops_when_it_is_probed_does_so_once_and_raw_still_works(when, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.6)
    source, began = f"{{% if {when} %}}{{{{ began() }}}}{LOOP}{{% endif %}}{{{{ messages[0].content }}}}", []
    engine = saying("ok", chat_template=source)
    engine.vocabulary.special_tokens = {"began": lambda: began.append(1)}
    with engine.llm() as llm:
        for _ in range(2):
            with pytest.raises(NbkitError, match=r"ran for .* another chat_template, or use raw"):
                llm.generate("hi")
            assert llm.generate("hi", raw=True).text == "ok"
    assert began == [1]


def test_every_real_template_renders_a_long_chat_as_transformers_does():
    chat = [{"role": ("user", "assistant")[turn % 2], "content": f"Turn {turn}. " * 200} for turn in range(201)]
    tokenizer, compared = byte_tokenizer(), 0
    for name, source in templates().items():
        try:
            expected = tokenizer.apply_chat_template(
                chat, chat_template=source, tokenize=False, add_generation_prompt=True
            )
        except Exception:  # it wants tools or parts
            continue
        if "Turn 200" in expected and "strftime_now" not in source:
            template = ChatTemplate(source, tokenizer.special_tokens_map, lambda _: False)
            same = template.render(chat, True, {}) == expected
            assert same, name
            compared += 1
    assert compared > 50


def test_the_limits_grow_with_the_messages():
    source = """{% set n = namespace(text='') %}{% for m in messages %}
    {%- set n.text = n.text + '{{"{}": {}}}'.format(m.role, m.content|tojson) ~ '%d%%' % 5 %}{% endfor %}{{ n.text }}"""
    rendered = ChatTemplate(source, {}, lambda _: False).render(
        [{"role": "user", "content": "a" * 10**5}] * 60, True, {}
    )
    same = rendered == ('{"user": "' + "a" * 10**5 + '"}5%') * 60
    assert same
