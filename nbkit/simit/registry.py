"""The skills that a router may pick from."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec

from nbkit.core import checks
from nbkit.core.errors import InputError, NbkitError, did_you_mean
from nbkit.simit.config import SIMITConfig
from nbkit.simit.skill import NATURAL, Skill

# Besides matplotlib, which every shipped skill needs.
_NEEDS = {
    "venn": "matplotlib_venn",
    "graph": "networkx",
    "flow": "networkx",
    "molecule": "rdkit",
    "circuit": "schemdraw",
}
_registered: dict[str, Skill] = {}


def skills() -> dict[str, Skill]:
    """The skills that nbkit ships and those that were registered, by name.

    One whose library is not installed is listed here, but is not offered to the router.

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
    installed = [name for name, skill in known.items() if all(map(find_spec, _modules(skill)))]
    chosen = {name: known[name] for name in config.skills or installed}
    require(*(module for skill in chosen.values() for module in _modules(skill)) if chosen else ["matplotlib"])
    return chosen


def require(*modules: str) -> None:
    if missing := [module.replace("_", "-") for module in dict.fromkeys(modules) if not find_spec(module)]:
        raise NbkitError(f"SIMIT needs more packages for this. Run: %pip install {' '.join(missing)}")


def _modules(skill: Skill | None) -> list[str]:
    """What a skill imports. That goes by its `draw`, since a shipped one may be registered again with other words."""
    names = [each.name for each in _shipped() if skill and each.draw is skill.draw]
    return [module for name in names for module in ("matplotlib", _NEEDS.get(name)) if module]


@cache
def _shipped() -> list[Skill]:
    """Imported at first use, since making a skill imports jsonschema."""
    from nbkit.simit.drawing.circuits import circuit_skill
    from nbkit.simit.drawing.diagrams import FLOW, GRAPH, VENN
    from nbkit.simit.drawing.formulas import formula_skill
    from nbkit.simit.drawing.molecules import molecule_skill
    from nbkit.simit.drawing.planes import GEOMETRY, SHAPES, VECTORS
    from nbkit.simit.drawing.sheets import CHART, TABLE, TEXT

    # These are made by a call, so that the child process that draws them starts without jsonschema.
    isolated = [formula_skill(), molecule_skill(), circuit_skill()]
    return [SHAPES, TABLE, CHART, VENN, GRAPH, FLOW, VECTORS, GEOMETRY, TEXT, *isolated]
