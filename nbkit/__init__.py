"""nbkit: a microscope for local models that lives in a notebook cell.

The names in `__all__` are the public interface. The subpackages are private.
"""

from typing import Any

from nbkit.analysis.compare import compare
from nbkit.backends.base import Capabilities
from nbkit.core.config import GenerationConfig, ModelConfig, SamplerConfig
from nbkit.core.errors import NbkitError
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import Alternative, StopReason, Token
from nbkit.models.chat import Chat
from nbkit.models.llm import LLM
from nbkit.models.loading import convert, load
from nbkit.results.comparison import Comparison
from nbkit.results.generation import Generation
from nbkit.results.profile import ProfilingData
from nbkit.results.scores import Scores
from nbkit.widgets.entry import explore, playground

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Alternative",
    "Capabilities",
    "Chat",
    "Comparison",
    "Generation",
    "GenerationConfig",
    "ModelConfig",
    "ModelInfo",
    "NbkitError",
    "ProfilingData",
    "SamplerConfig",
    "Scores",
    "StopReason",
    "Token",
    "compare",
    "convert",
    "explore",
    "load",
    "playground",
]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext nbkit`."""
    from nbkit.magics.extension import register

    register(shell)
