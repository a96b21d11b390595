"""What a third-party backend needs. See docs/plugins.md."""

from nbkit.backends.base import API_VERSION, Backend, Capabilities, Report, Request
from nbkit.core.thinking import ReplyFormat
from nbkit.decoding.transcript import Step

__all__ = ["API_VERSION", "Backend", "Capabilities", "ReplyFormat", "Report", "Request", "Step"]
