"""An adapter's folder as a model's source, in a real kernel."""

import pytest

from tests.support.adapters import save_adapter
from tests.support.kernel import Kernel


@pytest.mark.heavy
def test_cells_share_the_base_and_notice_new_training(tiny_folder, tmp_path):
    lora = save_adapter(tiny_folder, tmp_path / "lora")
    with Kernel() as kernel:
        kernel.check(f'%load_ext nbkit\n%model "{tiny_folder}" --as base\n%model {lora} --as tuned')
        kernel.check("from nbkit.models.base import client_of, open_models")
        assert kernel.value("client_of(tuned).root is client_of(base)")
        assert "adapter lora" in kernel.check(f"%%compare base {lora} --text\none two sunset").text
        assert kernel.value("(len(open_models()), max(_comparison.readings[1].kl[1:]) > 0.001)") == (2, True)
        save_adapter(tiny_folder, lora, seed=1)
        kernel.check(f"%model {lora} --as again\n%model --n-ctx 64 --as short")
        assert kernel.value("tuned.info.changes != again.info.changes == short.info.changes")
        assert kernel.value("short.info.n_ctx") == 64
        kernel.check(f'%model "{tiny_folder}" --draft-model base --as fast\n%model {lora} --draft-model base --as both')
        assert kernel.value("client_of(both).root is client_of(fast) is not client_of(base)")
        kernel.check("%unload base")
        assert kernel.value("(tuned.closed, again.closed, short.closed)") == (True, True, False)
