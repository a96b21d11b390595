"""What a third-party backend needs. See docs/plugins.md."""

from nbkit.core.thinking import ReplyFormat
from nbkit.decoding.detokenizer import Step
from nbkit.engines.backend import API_VERSION, Backend, Capabilities, Report, Request

__all__ = ["API_VERSION", "Backend", "Capabilities", "ReplyFormat", "Report", "Request", "Step"]
