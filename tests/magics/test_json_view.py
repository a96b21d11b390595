"""Which view a cell gives an answer under a schema."""

from tests.support.kernel import Kernel


def test_a_cell_shows_the_values_unless_it_asks_for_tokens():
    with Kernel() as kernel:
        kernel.check("%load_ext nbkit\nfrom tests.support.scripted import with_logits")
        kernel.check("llm, shape = with_logits([0] * 257).llm(), {'enum': ['a', 'b']}")
        for flags, values in {"": True, "-f json": True, "-f heatmap": False, "--by rank": False}.items():
            cell = kernel.check(f"%%generate llm --schema shape --temperature 0 {flags}\nx")
            assert ('or "b" 50%' in cell.html) == values
        assert kernel.value("_gen.fields['probability'].round(3).tolist()") == [0.5]
