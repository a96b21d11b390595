"""Making a GGUF file with llama.cpp's own converter and quantizer."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import sysconfig
import tarfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

from nbkit.core import machine
from nbkit.core.errors import InputError, LoadError, did_you_mean
from nbkit.core.files import user_path
from nbkit.core.progress import Progress, report
from nbkit.engines import converting
from nbkit.engines.llamacpp.inspection import TOOLS
from nbkit.processes import child
from nbkit.sources import conversions, positions, quantized, weights
from nbkit.sources.config_override import restated, with_older_layer_types
from nbkit.sources.source import Source

DEFAULT_QUANT = "q8_0"
_WRITTEN_BY_CONVERTER = ["f32", "f16", "bf16", "q8_0"]
# llama.cpp's other types need an importance matrix.
QUANTS = [
    *_WRITTEN_BY_CONVERTER,
    *["q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"],
    *["q3_k_l", "q3_k_m", "q3_k_s", "iq3_m", "iq3_s", "q2_k"],
]
_ALIASES = {"q5_k": "q5_k_m", "q4_k": "q4_k_m", "q3_k": "q3_k_m"}
# Quantized checkpoints whose weights the converter restores.
_METHODS = ("bitnet", "bsgemm-moe", "compressed-tensors", "fp8", "gptq", "modelopt", "modelopt_mixed", "mxfp4", "mxfp8")
_SCRIPT = "convert_hf_to_gguf.py"
_LORA_SCRIPT = "convert_lora_to_gguf.py"
_RUNNER = Path(__file__).with_name("run_converter.py")
_CONVERTER_PARTS = (_SCRIPT, _LORA_SCRIPT, "conversion", "gguf-py", "models", "LICENSE")


def convert(source: Source, quant: str | None) -> Path:
    quant = _ALIASES.get(quant or "", quant or DEFAULT_QUANT)
    if quant not in QUANTS:
        raise InputError(
            f"llama.cpp cannot make the quant {quant}.{did_you_mean(quant, QUANTS)} Choose from {', '.join(QUANTS)}."
        )
    if not quantized.is_readable(source, _METHODS):
        raise quantized.unreadable(source, "llama.cpp's converter")
    if positions.has_own_yarn_gain(weights.text_settings(source.folder)):
        raise LoadError(f"llama.cpp would ignore the attention_factor of {source.name}'s YaRN. Use another backend.")

    def make(scratch: Path) -> Path:
        direct = quant in _WRITTEN_BY_CONVERTER
        converted, smaller = scratch / "converted.gguf", scratch / "quantized.gguf"
        _run_converter(source, converted, "GGUF", "--outtype", quant if direct else "auto")
        if direct:
            return converted
        converting.run(TOOLS, "quantize", [converted, smaller, quant, machine.cpu_count()], f"Quantizing to {quant}")
        return smaller

    return conversions.cached("gguf", f"{conversions.entry_name(source, quant)}.gguf", make)


def convert_projector(source: Source, quant: str | None, *, insist: bool) -> Path | None:
    """The mmproj file of a model that takes images or sound. Only an F32 model gets one above 16 bits.

    llama.cpp knows the language part of more models than it has projectors for, so a failure is remembered.
    """
    if not source.settings().keys() & {"vision_config", "audio_config"}:
        return None
    kind = "f32" if quant == "f32" else "f16"
    name = f"{conversions.entry_name(source, f'mmproj-{kind}')}.gguf"
    failed = conversions.entry_path("gguf", f"{name}.{importlib.metadata.version('llama-cpp-python')}.failed")
    if failed.exists() and not (insist or conversions.entry_path("gguf", name).exists()):
        return None

    def make(scratch: Path) -> Path:
        _run_converter(source, scratch / "mmproj.gguf", "a projector", "--mmproj", "--outtype", kind)
        return next(scratch.glob("*.gguf"))

    try:
        return conversions.cached("gguf", name, make)
    except converting.ConverterError:
        with suppress(OSError):
            failed.touch()
        raise


def convert_lora(folder: Path, base: Path, label: str) -> Path:
    """The adapter in `folder`, as a file there. Of its `base`, only config.json is read."""
    arguments = [llama_cpp_source(_LORA_SCRIPT), folder, "--base", base, "--outfile", folder / "adapter.gguf"]
    converting.run(_RUNNER, "convert_lora", arguments, label)
    return folder / "adapter.gguf"


def _run_converter(source: Source, target: Path, making: str, *options: str) -> None:
    # For some tokenizers the converter runs a model's own code without asking.
    settings = [weights.read_settings(source.folder / name) for name in ("config.json", "tokenizer_config.json")]
    if not source.trust_remote_code and any("auto_map" in each for each in settings):
        raise weights.refuse_remote_code(source.name)
    with restated(source.folder, with_older_layer_types) as readable:
        arguments = [llama_cpp_source(), readable, "--outfile", target, *options]
        converting.run(_RUNNER, "convert", arguments, f"Converting {source.name} to {making}")


def llama_cpp_source(script: str = _SCRIPT) -> Path:
    """The converter and `models/templates`, which are in no wheel: the user's checkout, or from the source archive."""
    if checkout := os.environ.get("NBKIT_LLAMA_CPP_DIR"):
        if not (user_path(checkout) / script).is_file():
            raise LoadError(f"NBKIT_LLAMA_CPP_DIR is {checkout}, which has no {script}. Name a llama.cpp checkout.")
        return user_path(checkout)
    version = importlib.metadata.version("llama-cpp-python").partition("+")[0]
    name = f"llama-cpp-python-{version}"
    if (stored := conversions.entry_path("tools", name)).exists() and not (stored / script).exists():
        name += "-whole"  # an earlier release unpacked less of it
    return conversions.cached("tools", name, lambda scratch: _unpack(_download(version, scratch)))


def _download(version: str, scratch: Path) -> Path:
    report(Progress("Fetching llama.cpp's converter"))
    env = {}
    if not importlib.util.find_spec("pip"):  # as in an environment that uv made
        bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled").glob("pip-*.whl")
        env["PYTHONPATH"] = os.pathsep.join(map(str, bundled))
    options = ["--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch, f"llama-cpp-python=={version}"]
    try:
        child.run(child.PROGRAMS, "run_module", "pip", "download", *options, env=env)
        if archive := next(scratch.glob("*.tar.gz"), None):
            return archive
        raise child.ChildError(0, ["it saved no source archive"])
    except child.ChildError as error:
        converting.raise_if_disk_full(error, "Fetching llama.cpp's converter")
        raise LoadError(
            f"pip could not fetch llama.cpp's converter ({error.cause()}). "
            "Check the network, or set NBKIT_LLAMA_CPP_DIR to a llama.cpp checkout."
        ) from None


def _unpack(archive: Path) -> Path:
    root = archive.with_name("llama.cpp")
    with tarfile.open(archive) as tar:
        for member in tar:
            parts = PurePosixPath(member.name).parts
            wanted = parts[1:3] == ("vendor", "llama.cpp") and len(parts) > 3 and parts[3] in _CONVERTER_PARTS
            plain = member.isfile() and ".." not in parts and not member.name.endswith(".gguf")
            if wanted and plain and (content := tar.extractfile(member)):
                target = root.joinpath(*parts[3:])
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content.read())
    return root
