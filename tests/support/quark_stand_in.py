"""The little of AMD Quark 0.13 that transformers calls, for its `int8` scheme, and checkpoints laid out as Quark's."""

import json
import shutil
import sys
from types import ModuleType, SimpleNamespace

import safetensors.torch
import torch
from tqdm import tqdm

INPUT_SCALE = 0.125
EXPORT = {"pack_method": "reorder", "weight_format": "real_quantized"}


def config(weight, inputs=None, **more):
    layer = {"weight": weight, "input_tensors": inputs, "output_tensors": None}
    return {"quant_method": "quark", "global_quant_config": layer, "exclude": ["lm_head"], "export": EXPORT, **more}


INT8 = config({"dtype": "int8"}, {"dtype": "int8"})


def rounded(values, scale):
    return (values / scale).round().clamp(-128, 127)


def scale_of(weight):
    return weight.abs().max() / 127


def save(original, folder, quantization=INT8):
    """With no `quantization`, nothing but the scales shows that it is quantized."""
    shutil.copytree(original, folder)
    tensors = safetensors.torch.load_file(original / "model.safetensors")
    for name, weight in [each for each in tensors.items() if "_proj" in each[0]]:
        tensors[name], tensors[f"{name}_scale"] = rounded(weight, scale_of(weight)).to(torch.int8), scale_of(weight)
        tensors[name.replace("weight", "input_scale")] = torch.tensor(INPUT_SCALE)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | ({"quantization_config": quantization} if quantization else {}))
    )
    return folder


class QParamsLinear(torch.nn.Linear):
    """Like Quark's layers that rotate their input, it cannot run until it is told that its weights are there."""

    __module__ = "quark.torch.export.nn.modules.qparamslinear"

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.weight = torch.nn.Parameter(self.weight.data.to(torch.int8), requires_grad=False)
        self.weight_quantizer, self.input_quantizer = torch.nn.Module(), torch.nn.Module()
        for quantizer in (self.weight_quantizer, self.input_quantizer):
            quantizer.register_buffer("scale", torch.empty(()))

    def post_process_after_loading(self):
        self.transform = torch.nn.Identity()

    def forward(self, inputs):
        inputs = rounded(self.transform(inputs), self.input_quantizer.scale) * self.input_quantizer.scale
        return torch.nn.functional.linear(inputs, self.weight * self.weight_quantizer.scale)


class QConfig:
    __module__ = "quark.torch.quantization.config.config"

    @classmethod
    def from_dict(cls, values):
        (own := cls()).to_dict = lambda: values
        return own


def _map_to_quark(model, *_, **__):
    for name, module in sys.modules["quark.torch.export.api"].tqdm(list(model.named_modules())):
        if name.endswith("_proj"):
            model.set_submodule(name, QParamsLinear(module))


def set_available(monkeypatch, available):
    for module in ("utils.import_utils", "utils.quantization_config", "quantizers.quantizer_quark"):
        monkeypatch.setattr(f"transformers.{module}.is_quark_available", lambda: available)


def install(monkeypatch):
    set_available(monkeypatch, True)
    for name, members in {
        "quark": {"__version__": "0.13"},
        "quark.torch.export.api": {"_map_to_quark": _map_to_quark, "tqdm": tqdm},
        "quark.torch.export.config.config": {"JsonExporterConfig": SimpleNamespace},
        "quark.torch.export.main_export.quant_config_parser": {"QuantConfigParser": None},
        "quark.torch.quantization.config.config": {"QConfig": QConfig},
    }.items():
        vars(module := ModuleType(name)).update(members)
        monkeypatch.setitem(sys.modules, name, module)
