"""nbkit: a microscope for local models that lives in a notebook cell.

The names in `__all__` are the public interface. The subpackages are private.
"""

from typing import Any

from nbkit import metrics, simit, views  # noqa: F401  (importing views fills the table in results/display.py)
from nbkit.analysis.bench.api import bench
from nbkit.analysis.compare import compare
from nbkit.analysis.evaluate.api import evaluate
from nbkit.analysis.evaluate.grade import grade
from nbkit.analysis.harness.api import as_lm_eval
from nbkit.analysis.perplexity import perplexity
from nbkit.core.audio import Audio
from nbkit.core.calls.tool_call import ToolCall
from nbkit.core.config import GenerationConfig, ModelConfig, SamplerConfig
from nbkit.core.embedding import EmbeddingConfig
from nbkit.core.errors import NbkitError
from nbkit.core.identity import ModelInfo
from nbkit.core.tokens import Alternative, StopReason, Token
from nbkit.engines.backend import Capabilities
from nbkit.media.audio import open_audio
from nbkit.media.images import open_image
from nbkit.media.video import open_video
from nbkit.models.chat import Chat
from nbkit.models.cv import CVModel
from nbkit.models.embedder import Embedder
from nbkit.models.llm import LLM
from nbkit.models.loading import convert, load
from nbkit.models.run import Run
from nbkit.models.stats import Stats
from nbkit.models.transcriber import Transcriber
from nbkit.models.vlm import VLM
from nbkit.results.activations import Activations
from nbkit.results.attention import Attention
from nbkit.results.attribution import Attribution
from nbkit.results.beams import Beam, Beams
from nbkit.results.benchmark import Benchmark
from nbkit.results.comparison import Comparison
from nbkit.results.confusion import Confusion
from nbkit.results.direction import Direction
from nbkit.results.embeddings import Embeddings, Neighbours
from nbkit.results.evaluation import Evaluation
from nbkit.results.experiment import Experiment
from nbkit.results.generation import Generation
from nbkit.results.lens import Lens
from nbkit.results.occlusion import Occlusion
from nbkit.results.opening import open_result
from nbkit.results.patching import Patching
from nbkit.results.perplexity import Perplexity
from nbkit.results.profile import ProfilingData
from nbkit.results.samples import Samples
from nbkit.results.scores import Scores
from nbkit.results.subtitles import Segment
from nbkit.results.vision import BoundingBox, CVResult, CVResults
from nbkit.widgets.entry import explore, playground

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "VLM",
    "Activations",
    "Alternative",
    "Attention",
    "Attribution",
    "Audio",
    "Beam",
    "Beams",
    "Benchmark",
    "BoundingBox",
    "CVModel",
    "CVResult",
    "CVResults",
    "Capabilities",
    "Chat",
    "Comparison",
    "Confusion",
    "Direction",
    "Embedder",
    "EmbeddingConfig",
    "Embeddings",
    "Evaluation",
    "Experiment",
    "Generation",
    "GenerationConfig",
    "Lens",
    "ModelConfig",
    "ModelInfo",
    "NbkitError",
    "Neighbours",
    "Occlusion",
    "Patching",
    "Perplexity",
    "ProfilingData",
    "Run",
    "SamplerConfig",
    "Samples",
    "Scores",
    "Segment",
    "Stats",
    "StopReason",
    "Token",
    "ToolCall",
    "Transcriber",
    "as_lm_eval",
    "bench",
    "compare",
    "convert",
    "evaluate",
    "explore",
    "grade",
    "load",
    "metrics",
    "open_audio",
    "open_image",
    "open_result",
    "open_video",
    "perplexity",
    "playground",
    "simit",
]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext nbkit`."""
    from nbkit.magics.extension import register

    register(shell)
