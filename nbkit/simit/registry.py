"""The skills that a router may pick from."""

from __future__ import annotations

from importlib.util import find_spec

from nbkit.core import checks
from nbkit.core.errors import InputError, NbkitError, did_you_mean
from nbkit.simit.config import SIMITConfig
from nbkit.simit.skill import NATURAL, Skill

_NEEDS = {"venn": "matplotlib_venn", "graph": "networkx", "flow": "networkx"}
_registered: dict[str, Skill] = {}


def skills() -> dict[str, Skill]:
    """The skills that nbkit ships and those that were registered, by name.

    Examples:
        >>> list(nbkit.simit.skills())[:3]
        ['shapes', 'table', 'chart']
        >>> nbkit.simit.skills()["text"].draw({"lines": ["OPEN"]}).size
        (512, 512)
    """
    return {skill.name: skill for skill in _shipped()} | _registered


def register_skill(skill: Skill) -> None:
    """Offer a skill to every `SIMIT` in this process.

    Args:
        skill: The skill. It replaces one with the same name.

    Examples:
        >>> from dataclasses import replace
        >>> text = nbkit.simit.skills()["text"]
        >>> nbkit.simit.register_skill(replace(text, description="a road sign"))
        >>> nbkit.simit.skills()["text"].description
        'a road sign'
        >>> nbkit.simit.register_skill(text)  # put it back
    """
    if not isinstance(skill, Skill):
        checks.refuse("skill", "a Skill", skill)
    _registered[skill.name] = skill


def allowed_skills(config: SIMITConfig, *, natural: bool) -> dict[str, Skill | None]:
    """The skills that `config` allows, in its order. `None` stands for the image generator."""
    known: dict[str, Skill | None] = {**({NATURAL: None} if natural else {}), **skills()}
    for name in config.skills or ():
        if name == NATURAL and not natural:
            raise InputError(f"The {NATURAL} skill needs a model that paints. Pass SIMIT an image_generator.")
        if name not in known:
            hint = did_you_mean(name, known) or f" The skills are {', '.join(known)}."
            raise InputError(f"There is no skill called {name}.{hint}")
    chosen = {name: known[name] for name in config.skills or known}
    shipped = [name for name, skill in chosen.items() if skill in _shipped()]
    require(*(module for name in shipped for module in ("matplotlib", _NEEDS.get(name)) if module))
    return chosen


def require(*modules: str) -> None:
    if missing := [module.replace("_", "-") for module in dict.fromkeys(modules) if not find_spec(module)]:
        raise NbkitError(f"SIMIT needs more packages for this. Run: %pip install {' '.join(missing)}")


def _shipped() -> list[Skill]:
    """Imported at first use, since making a skill imports jsonschema."""
    from nbkit.simit.drawing.diagrams import FLOW, GRAPH, VENN
    from nbkit.simit.drawing.planes import GEOMETRY, SHAPES, VECTORS
    from nbkit.simit.drawing.sheets import CHART, TABLE, TEXT

    return [SHAPES, TABLE, CHART, VENN, GRAPH, FLOW, VECTORS, GEOMETRY, TEXT]
