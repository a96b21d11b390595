"""SIMIT: when a VLM is unsure, it imagines solved examples and answers again with them. See docs/simit.md."""

from nbkit.simit.config import SIMITConfig
from nbkit.simit.method import SIMIT
from nbkit.simit.registry import register_skill, skills
from nbkit.simit.result import Cost, Example, SIMITResult
from nbkit.simit.skill import Skill
from nbkit.simit.tuned import Tuning

__all__ = ["SIMIT", "Cost", "Example", "SIMITConfig", "SIMITResult", "Skill", "Tuning", "register_skill", "skills"]
