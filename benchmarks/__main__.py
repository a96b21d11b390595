"""Run the benchmarks, or those that are named, and print a row of a table for each measure."""

from __future__ import annotations

import argparse

from benchmarks import (
    adapters,
    attribution,
    beams,
    decode,
    drafts,
    fields,
    footprint,
    growth,
    inside,
    interrupting,
    lm_tasks,
    mapping,
    plain_install,
    reuse,
    samples,
    servers,
    starting,
    structured,
)
from nbkit.analysis.bench.environment import hardware, versions

MEASURES = {
    measure.__name__: measure
    for measure in [
        *[decode.llama_cpp, decode.wide_vocabulary, decode.transformers, decode.onnx, decode.mlx],
        *[decode.bare_360m, decode.bare_1_7b, servers.servers_135m, servers.servers_360m, servers.servers_1_7b],
        *[starting.first_token, starting.first_token_llama_cpp],
        *[decode.schema, decode.drafting, reuse.edited_prompt, reuse.second_question, reuse.batch],
        *[
            footprint.scoring_memory,
            footprint.loading,
            footprint.long_answer,
            footprint.saved_output,
            mapping.many_rows,
            interrupting.interrupts,
        ],
        *[inside.lens, inside.patching, inside.steering],
        *[plain_install.plain_360m, plain_install.plain_1_7b],
        adapters.adapters,
        attribution.attribution,
        samples.samples,
        beams.beams,
        fields.options,
        structured.structured,
        lm_tasks.lm_eval,
        *drafts.MEASURES,
        *growth.MEASURES,
    ]
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MEASURES))
names = parser.parse_args().names
if unknown := set(names) - set(MEASURES):
    parser.error(f"There is no benchmark {min(unknown)}. Choose from {', '.join(MEASURES)}.")
print(hardware(), versions(["transformers", "llama_cpp", "mlx", "onnx"]), sep="\n", end="\n\n")
print("| Measure | Median | Quartiles | Target | | Sides |\n" + "|---" * 6 + "|")
for name in names or MEASURES:
    for row in MEASURES[name]():
        print(row, flush=True)
