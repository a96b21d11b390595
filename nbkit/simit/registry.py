"""The skills that a router may pick from."""

from __future__ import annotations

from importlib.util import find_spec

from nbkit.core import checks
from nbkit.core.errors import InputError, NbkitError, did_you_mean
from nbkit.simit.config import SIMITConfig
from nbkit.simit.drawing import diagrams, planes, sheets
from nbkit.simit.skill import NATURAL, Skill

_SHIPPED = [
    planes.SHAPES,
    sheets.TABLE,
    sheets.CHART,
    diagrams.VENN,
    diagrams.GRAPH,
    diagrams.FLOW,
    planes.VECTORS,
    planes.GEOMETRY,
    sheets.TEXT,
]
_NEEDS = {"venn": "matplotlib_venn", "graph": "networkx", "flow": "networkx"}
_skills = {skill.name: skill for skill in _SHIPPED}


def skills() -> dict[str, Skill]:
    """The registered skills, by name."""
    return dict(_skills)


def register_skill(skill: Skill) -> None:
    """Add a skill, or replace the one with its name."""
    if not isinstance(skill, Skill):
        checks.refuse("skill", "a Skill", skill)
    _skills[skill.name] = skill


def offered(config: SIMITConfig, *, natural: bool) -> dict[str, Skill | None]:
    """The skills that `config` allows, in its order. `None` stands for the image generator."""
    known: dict[str, Skill | None] = {**({NATURAL: None} if natural else {}), **_skills}
    for name in config.skills or ():
        if name == NATURAL and not natural:
            raise InputError(f"The {NATURAL} skill needs a model that paints. Pass SIMIT an image_generator.")
        if name not in known:
            hint = did_you_mean(name, known) or f" The skills are {', '.join(known)}."
            raise InputError(f"There is no skill called {name}.{hint}")
    chosen = {name: known[name] for name in config.skills or known}
    shipped = [name for name, skill in chosen.items() if skill in _SHIPPED]
    require(*(module for name in shipped for module in ("matplotlib", _NEEDS.get(name)) if module))
    return chosen


def require(*modules: str) -> None:
    if missing := [module.replace("_", "-") for module in dict.fromkeys(modules) if not find_spec(module)]:
        raise NbkitError(f"SIMIT needs more packages for this. Run: %pip install {' '.join(missing)}")
