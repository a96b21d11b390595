"""The skills that draw in a child process, and those whose library is missing."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import networkx as nx
import numpy as np
import psutil
import pytest
from PIL import Image
from rdkit.Chem.rdMolDescriptors import CalcMolFormula
from scipy import ndimage

from nbkit import NbkitError
from nbkit.simit import SIMITConfig, register_skill, registry, skills
from nbkit.simit.drawing import circuits, isolated, molecules
from nbkit.simit.drawing.canvas import wrapped
from nbkit.simit.drawing.isolated import Isolated
from nbkit.simit.specs import parsed
from tests.support import drawers
from tests.support.imaginer import PICTURE, QUESTION, scripted
from tests.support.simit_specs import SPECS, circuit

pytestmark = pytest.mark.extras
NEW = ["formula", "molecule", "circuit"]
FORMULAS = """acetaldehyde C2H4O, acetic acid C2H4O2, acetone C3H6O, acetylene C2H2, ammonia H3N, aniline C6H7N,
aspirin C9H8O4, benzene C6H6, benzoic acid C7H6O2, butane C4H10, caffeine C8H10N4O2, carbon dioxide CO2,
carbon monoxide CO, chloroform CHCl3, cyclohexane C6H12, ethane C2H6, ethanol C2H6O, ethene C2H4, ethylene C2H4,
ethyne C2H2, formaldehyde CH2O, glucose C6H12O6, glycerol C3H8O3, glycine C2H5NO2, hexane C6H14, hydrogen peroxide H2O2,
methane CH4, methanol CH4O, naphthalene C10H8, pentane C5H12, phenol C6H6O, propane C3H8, pyridine C5H5N,
sulfuric acid H2O4S, toluene C7H8, urea CH4N2O, water H2O"""


def molecule(smiles, name=""):
    return skills()["molecule"].draw({"name": name, "smiles": smiles})


def formula(*lines):
    return skills()["formula"].draw({"lines": list(lines)})


def ink(picture):
    return np.asarray(picture.convert("L")) < 200


def enclosed_areas(picture, least=2000):
    regions, _ = ndimage.label(~ink(picture))
    return int((np.bincount(regions.flat)[2:] > least).sum())  # 0 is the ink, and 1 the outside


def test_a_known_name_has_its_textbook_formula_whatever_smiles_comes_with_it():
    expected = dict(each.strip().rsplit(" ", 1) for each in FORMULAS.split(","))
    found = {name: molecules.structure({"name": name.title(), "smiles": "?"}) for name in molecules.KNOWN}
    assert {name: CalcMolFormula(each) for name, each in found.items()} == expected


def test_a_molecule_has_its_rings_and_its_atoms_colours_and_no_name():
    assert [enclosed_areas(molecule(smiles)) for smiles in ("CCCCCC", "C1CCCCC1", "c1ccc2ccccc2c1")] == [0, 1, 2]
    colours = [{colour for _, colour in molecule(smiles).getcolors(2**18)} for smiles in ("CCO", "CCN")]
    assert [((255, 0, 0) in each, (0, 0, 255) in each) for each in colours] == [(True, False), (False, True)]
    assert molecule("CCCO", "propanol") == molecule("CCCO")


@pytest.mark.parametrize(("in_series", "in_parallel"), [*product(range(5), repeat=2)][1:])
def test_a_circuit_has_the_resistance_that_ohm_s_law_gives(in_series, in_parallel):
    series, parallel = [1, 2, 4, 8][:in_series], [3, 5, 7, 11][:in_parallel]
    spec = circuit("battery", *([f"resistor:{ohms}" for ohms in group] for group in (series, parallel)))
    (source, *branches), junctions = circuits._branches(spec)
    net = nx.Graph(
        (each.start, each.end, {"ohms": float(each.part["label"]) if each.part else 1e-6}) for each in branches
    )
    expected = sum(series) + (1 / sum(1 / ohms for ohms in parallel) if parallel else 0)
    assert nx.resistance_distance(net, source.start, source.end, weight="ohms") == pytest.approx(expected, abs=1e-3)
    assert set(junctions) == {node for node, degree in net.degree if degree > 2}


def test_each_part_has_its_own_symbol_and_nothing_leaves_the_picture():
    draw, kinds = skills()["circuit"].draw, [*circuits._PARTS]
    assert len({draw(circuit("AC source", [kind])).tobytes() for kind in kinds}) == len(kinds)
    assert enclosed_areas(draw(circuit("AC source", ["resistor"], ["resistor"] * 3)), least=5000) == 3
    full = [f"{kind}:{label}" for kind, label in zip(kinds, ["W" * 10, r"$\x{$"] * 2, strict=False)]
    marks = ink(draw(circuit("battery:" + "W" * 10, full, full)))
    assert marks.sum() == marks[2:-2, 2:-2].sum()


def test_a_formula_is_typeset():
    def places(line, axis):
        return sorted(ndimage.find_objects(ndimage.label(ink(formula(line)))[0]), key=lambda box: box[axis].start)

    top, bar, bottom = places(r"\frac{1}{2}", 0)
    assert top[0].stop <= bar[0].start < bar[0].stop <= bottom[0].start
    for base, power in (places("8^3", 1), places("8³", 1)):
        assert power[0].stop < base[0].stop - 10


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (json.loads(r'"\frac{\beta}{\nu} \times \rho"'), r"\frac{\beta}{\nu} \times \rho"),
        (r"$$\displaystyle \tfrac12 \le 2^10$$", r"\frac{1}{2} \leq 2^{10}"),
        (r"\[ \\sqrt{2} \implies 5% \]", r"\sqrt{2} \Rightarrow 5\%"),
        ("2*pi <= sqrt(x) -> sin(x)", r"2\times \pi \leq \sqrt{x} \rightarrow \sin(x)"),
        (r"x_12**2 &= \sqrt2 + $5", r"x_{12}^{2} = \sqrt{2} + \$5"),
        ("x**0.5 + 2**(n+(1)) + e^(-x) + a^-n", r"x^{0.5} + 2^{n+(1)} + e^{-x} + a^{-n}"),
        (r"sqrt((a+b)/2) != \sqrt 2.5 + \sqrt(y)", r"\sqrt{(a+b)/2} \neq \sqrt{2.5} + \sqrt{y}"),
        ("1 1/2 + 3! = x", r"1\ 1/2 + 3{!} = x"),
    ],
    ids=range(8),
)
def test_a_formula_is_read_as_a_model_means_it(written, meant):
    assert formula(written) == formula(meant)


@pytest.mark.parametrize("letter", "ye")
def test_two_equations_are_not_run_together(letter):
    with pytest.raises(ValueError, match="a line of its own"):
        formula(f"x = 1\n{letter} = 2")


def test_a_label_is_not_cut_in_a_number():
    assert wrapped("R1=1000Ω", 6) + wrapped(" Vs =  -12.5V", 6) == "R1=1000ΩVs =\n-12.5V"


def test_a_lone_backslash_is_explained():
    with pytest.raises(ValueError, match="each backslash twice"):
        parsed(r'{"lines": ["\sqrt{2}"]}', skills()["formula"].schema)


@pytest.mark.parametrize(
    ("draw", "text", "complaint"),
    [
        (molecule, "", "not valid SMILES"),
        (molecule, "ethanol", "not valid SMILES"),
        (molecule, "C6H12O6", "not a formula"),
        (molecule, "CC(C", "do not pair up"),
        (molecule, "C1CC", "ring 1 .* never closed"),
        (molecule, "CC(C)(C)(C)C", "atom 2 of smiles, C, has more bonds"),
        (molecule, "c1cccc1", "aromatic"),
        (molecule, "C12C3C4C1C5C2C3C45", "on top of each other"),
        (molecule, "[#200]", "cannot be drawn"),
        (molecule, "C" * 41, "41 atoms, and 40 fit"),
        (molecule, "CCO |$a;b;c$|", "cannot have ' '"),
        (formula, r"\input{notes.tex}", r"no command \\input"),
        (formula, r"\begin{matrix}1\end{matrix}", "no matrix"),
        (formula, r"\frac{1}", r"write \\frac\{num\}\{den\}"),
        (formula, "x^{2", "needs its }"),
        (formula, "x^a^b", "two superscripts"),
        (formula, "x^", "not LaTeX math"),
        (formula, "{" * 50 + "x" + "}" * 50, "deep"),
        (formula, r"a\hspace{99999999999999}b", "too large"),
        (formula, "狐", "font"),
        (formula, "$ $", "blank"),
        (formula, r"\quad", "blank"),
    ],
    ids=lambda value: ascii(value[:12]) if isinstance(value, str) else value.__name__,
)
def test_a_fault_is_one_plain_line_and_nothing_is_printed(draw, text, complaint, capfd):
    with pytest.raises(ValueError, match=rf"\A.*{complaint}.*\Z"):
        draw(text)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "bad", "fault"),
    [
        ("molecule", {"name": "", "smiles": "C1CC"}, "never closed"),
        ("circuit", circuit("battery"), "joined to nothing"),
    ],
    ids=["molecule", "circuit"],
)
def test_a_fault_goes_back_to_the_model(name, bad, fault):
    simit, model = scripted({"route": name, "spec": json.dumps(bad), "repair": json.dumps(SPECS[name][0])})
    assert simit.answer(PICTURE, QUESTION).examples[0].image == skills()[name].draw(SPECS[name][0])
    assert fault in model.of("repair")[0].text


def test_threads_each_get_their_own_picture_of_each_example():
    jobs = [(skills()[name].draw, spec) for name in NEW for spec in skills()[name].examples.values()]
    with ThreadPoolExecutor(4) as pool:
        pictures = list(pool.map(lambda job: job[0](job[1]), jobs))
    assert pictures == [draw(spec) for draw, spec in jobs]


def test_the_kernel_imports_none_of_the_libraries_and_its_settings_do_not_count(tmp_path):
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nmathtext.default: bf\nlines.antialiased: False")
    code = f"""import sys, nbkit.simit
for name, spec in {[(name, SPECS[name][0]) for name in NEW]!a}:
    nbkit.simit.skills()[name].draw(spec).save(name + ".png")
assert not {{"matplotlib", "schemdraw", "rdkit"}} & set(sys.modules)"""
    env = {**os.environ, "MPLBACKEND": "module://absent"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)
    for name in NEW:
        assert Image.open(tmp_path / f"{name}.png").tobytes() == skills()[name].draw(SPECS[name][0]).tobytes()


def test_a_drawing_that_hangs_or_crashes_costs_only_its_process(monkeypatch):
    def process():
        return psutil.Process(Isolated(drawers.signed)({}).info["pid"])

    first = process()
    assert process() == first
    with monkeypatch.context() as patch:
        patch.setattr(isolated, "TIME_LIMIT_S", 0.2)
        with pytest.raises(ValueError, match=r"over 0\.2 seconds"):
            Isolated(drawers.hangs)({})
    assert not first.is_running()
    with pytest.raises(ValueError, match="crashed"):
        Isolated(drawers.dies)({})
    (idle := process()).kill()
    idle.wait()
    assert process() != idle
    with pytest.raises(NbkitError, match=r"%pip install absent$"):
        Isolated(drawers.signed, ("absent.part",))({})


def test_an_interrupt_leaves_no_late_picture_for_the_next_spec():
    expected = formula("x")
    with pytest.raises(KeyboardInterrupt):
        Isolated(drawers.interrupts)({})
    assert formula("x") == expected


def test_a_skill_without_its_library_is_not_offered_and_naming_it_gives_the_install_line(monkeypatch):
    def offered(**config):
        return list(registry.allowed_skills(SIMITConfig(**config), natural=False))

    missing = {"rdkit", "schemdraw", "matplotlib_venn"}
    monkeypatch.setattr(registry, "find_spec", lambda module: module not in missing)
    monkeypatch.setattr(registry, "_registered", {})
    register_skill(replace(skills()["molecule"], name="drug"))
    assert set(skills()) - set(offered()) == {"molecule", "drug", "circuit", "venn"}
    with pytest.raises(NbkitError, match=r"%pip install rdkit matplotlib-venn$"):
        offered(skills=["shapes", "molecule", "venn"])
    missing.add("matplotlib")
    with pytest.raises(NbkitError, match=r"%pip install matplotlib$"):
        offered()
    register_skill(replace(skills()["circuit"], draw=print))
    assert offered() == ["circuit"]
