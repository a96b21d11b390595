"""Structural formulas, drawn by RDKit from SMILES."""

from __future__ import annotations

import io
import re
from collections import Counter
from typing import Any

import numpy as np
from PIL.Image import Image
from PIL.Image import open as open_png

from nbkit.simit.drawing.canvas import SIDE
from nbkit.simit.drawing.isolated import Isolated
from nbkit.simit.skill import Skill
from nbkit.simit.specs import record, words

_MOST_ATOMS = 40
_MOST_SPELT_OUT = 4
_CLEARANCE = 0.15  # a bond is 1.5 long
# A small model knows these names far better than their SMILES.
KNOWN = {
    "acetaldehyde": "CC=O",
    "acetic acid": "CC(=O)O",
    "acetone": "CC(=O)C",
    "acetylene": "C#C",
    "ammonia": "N",
    "aniline": "Nc1ccccc1",
    "aspirin": "CC(=O)Oc1ccccc1C(=O)O",
    "benzene": "c1ccccc1",
    "benzoic acid": "OC(=O)c1ccccc1",
    "butane": "CCCC",
    "caffeine": "Cn1cnc2c1c(=O)n(C)c(=O)n2C",
    "carbon dioxide": "O=C=O",
    "carbon monoxide": "[C-]#[O+]",
    "chloroform": "ClC(Cl)Cl",
    "cyclohexane": "C1CCCCC1",
    "ethane": "CC",
    "ethanol": "CCO",
    "ethene": "C=C",
    "ethylene": "C=C",
    "ethyne": "C#C",
    "formaldehyde": "C=O",
    "glucose": "OC[C@H]1OC(O)[C@H](O)[C@@H](O)[C@@H]1O",
    "glycerol": "OCC(O)CO",
    "glycine": "NCC(=O)O",
    "hexane": "CCCCCC",
    "hydrogen peroxide": "OO",
    "methane": "C",
    "methanol": "CO",
    "naphthalene": "c1ccc2ccccc2c1",
    "pentane": "CCCCC",
    "phenol": "Oc1ccccc1",
    "propane": "CCC",
    "pyridine": "c1ccncc1",
    "sulfuric acid": "OS(=O)(=O)O",
    "toluene": "Cc1ccccc1",
    "urea": "NC(=O)N",
    "water": "O",
}
# RDKit's own yellow and cyan are hard to read on white.
_DARKER = {9: (0.0, 0.55, 0.55), 15: (0.85, 0.4, 0.0), 16: (0.65, 0.55, 0.0), 17: (0.0, 0.55, 0.0)}


def structure(spec: dict[str, Any]) -> Any:
    """The spec's molecule, as RDKit holds one."""
    from rdkit import Chem

    smiles = KNOWN.get(" ".join(spec["name"].lower().split())) or spec["smiles"].strip()
    if stray := re.search(r"[^A-Za-z0-9()\[\]=#:/\\@+%.-]", smiles):
        raise ValueError(f"smiles cannot have {stray[0]!a}; write only atoms and bonds, as in CC(=O)O")
    molecule = Chem.MolFromSmiles(smiles, sanitize=False)
    if not smiles or molecule is None:
        raise ValueError(_syntax_fault(smiles))
    if (count := molecule.GetNumAtoms()) > _MOST_ATOMS:
        raise ValueError(f"smiles has {count} atoms, and {_MOST_ATOMS} fit")
    if problems := Chem.DetectChemistryProblems(molecule):
        if problems[0].GetType() != "AtomValenceException":
            raise ValueError("small letters in smiles are only for an aromatic ring, as in c1ccccc1; use capitals")
        atom = molecule.GetAtomWithIdx(problems[0].GetAtomIdx())
        raise ValueError(f"atom {atom.GetIdx() + 1} of smiles, {atom.GetSymbol()}, has more bonds than it can make")
    return Chem.MolFromSmiles(smiles)


def _syntax_fault(smiles: str) -> str:
    """RDKit only logs why it could not read one."""
    if smiles.count("(") != smiles.count(")") or smiles.count("[") != smiles.count("]"):
        return "the brackets in smiles do not pair up"
    bare = re.sub(r"\[.*?\]", "", smiles)
    if "H" in bare:
        return "smiles is not a formula such as C2H6O: leave out H and write every other atom, as in CCO"
    if unclosed := [ring for ring, uses in Counter(re.findall(r"%\d\d|\d", bare)).items() if uses % 2]:
        return f"ring {unclosed[0]} in smiles is never closed; a digit marks both ends of a ring, as in C1CCCC1"
    return "smiles is not valid SMILES; write atoms and bonds, as in CC(=O)O, and a metal in brackets, as in [Na+]"


def _molecule(spec: dict[str, Any]) -> Image:
    """A small molecule has every atom written out, and a larger one is skeletal. A name could give an answer away."""
    from rdkit import Chem
    from rdkit.Chem.Draw import rdMolDraw2D

    molecule, drawer = structure(spec), rdMolDraw2D.MolDraw2DCairo(SIDE, SIDE)
    options: Any = drawer.drawOptions()  # RDKit's stubs give its fields the wrong types
    if molecule.GetNumHeavyAtoms() <= _MOST_SPELT_OUT:
        molecule = Chem.AddHs(molecule)
        for atom in molecule.GetAtoms():
            if atom.GetSymbol() == "C" and not (atom.GetFormalCharge() or atom.GetIsotope()):
                options.atomLabels[atom.GetIdx()] = "C"
    options.bondLineWidth, options.padding, options.minFontSize, options.maxFontSize = 3, 0.08, 20, 60
    options.includeMetadata = False
    options.updateAtomPalette(_DARKER)
    molecule = rdMolDraw2D.PrepareMolForDrawing(molecule)
    if _hides_bonds(molecule):
        raise ValueError("its atoms would lie on top of each other in a flat picture; write a simpler molecule")
    drawer.DrawMolecule(molecule)
    drawer.FinishDrawing()
    return open_png(io.BytesIO(drawer.GetDrawingText())).convert("RGB")


def _hides_bonds(molecule: Any) -> bool:
    """Whether an atom lies on another's bond. Cubane, for one, would look like three squares in a row."""
    places = molecule.GetConformer().GetPositions()
    for bond in molecule.GetBonds():
        ends = [bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()]
        start, along, others = places[ends[0]], places[ends[1]] - places[ends[0]], np.delete(places, ends, axis=0)
        nearest = start + np.clip((others - start) @ along / (along @ along), 0, 1)[:, None] * along
        if (np.linalg.norm(others - nearest, axis=1) < _CLEARANCE).any():
            return True
    return False


def molecule_skill() -> Skill:
    return Skill(
        name="molecule",
        description="the chemical structure of a molecule",
        schema=record(
            name=words(40, fewest=0),
            smiles={**words(100, fewest=0), "description": "its atoms and bonds in SMILES, such as CC(=O)O"},
        ),
        draw=Isolated(_molecule, ("rdkit.Chem.Draw",)),
        examples={
            "The image shows a molecule of propanol.": {"name": "propanol", "smiles": "CCCO"},
            "The picture shows cyclopentane, a ring of five carbon atoms.": {
                "name": "cyclopentane",
                "smiles": "C1CCCC1",
            },
            "The image shows the structure of formic acid.": {"name": "formic acid", "smiles": "OC=O"},
        },
    )
