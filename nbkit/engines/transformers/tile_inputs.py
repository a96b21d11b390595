"""The arguments of `forward`, besides the token ids, for one tile of an image or a sound."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from nbkit.decoding.multimodal import Tile

_UNUSED_OUTPUTS = ("last_hidden_state", "hidden_states", "attentions")


class TileInputs:
    def __init__(self, model: Any, image_token: int | None) -> None:
        self._model = model
        self._image_token = image_token
        self._arguments = inspect.signature(model.forward).parameters
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        self.spatial = self._rope_index is not None
        """Positions have three axes (Qwen's M-RoPE), and an image takes fewer of them than it has tokens."""

    def positions(self, ids: Sequence[int], inputs: dict[str, Any]) -> int:
        return int(self._rope_positions(ids, inputs).max()) + 1 if self.spatial else len(ids)

    def forward_arguments(self, tile: Tile, ids: Sequence[int], length: int, position: int) -> dict[str, Any]:
        """For a tile that follows `length` tokens and starts at `position`."""
        kind, inputs = tile.inputs
        device, dtype = self._model.device, self._model.dtype
        options = {
            name: value.to(device, dtype if value.is_floating_point() else None) for name, value in inputs.items()
        }
        if kind == "image" and "mm_encoder_outputs" in self._arguments:
            if tile.features is None:
                tile.features = self._encode(options)
                tile.inputs = kind, {name: value for name, value in inputs.items() if not name.startswith("pixel_")}
            options = {"mm_encoder_outputs": {"image": tile.features}}
        if self.spatial:
            positions = (self._rope_positions(ids, inputs) + position).to(device) if kind == "image" else None
            options["position_ids"] = positions
        elif kind == "image":
            # Where these exist, they let an image's tokens attend to each other in both directions.
            kinds = torch.cat([torch.zeros(1, length, dtype=torch.long), self._is_image(ids)], 1).to(device)
            options |= {name: kinds for name in ("token_type_ids", "mm_token_type_ids") if name in self._arguments}
            self._crop_next_sliding_mask()
        return options

    def _crop_next_sliding_mask(self) -> None:
        """transformers 5.15 makes Gemma's sliding mask as wide as the prompt, though the cache holds only a window."""

        def crop(_: Any, __: Any, given: dict[str, Any]) -> None:
            hook.remove()
            masks: Any = given.get("attention_mask")
            cache: Any = given.get("past_key_values", given.get("cache"))
            mask = masks.get("sliding_attention") if isinstance(masks, dict) else None
            if isinstance(mask, torch.Tensor) and True in (sliding := getattr(cache, "is_sliding", [])):
                width = cache.get_mask_sizes(mask.shape[-2], sliding.index(True))[0]
                masks["sliding_attention"] = mask[..., -width:]

        hook = self._model.get_decoder().register_forward_pre_hook(crop, with_kwargs=True)

    def _encode(self, inputs: dict[str, Any]) -> Any:
        encode = self._model.base_model.get_image_features
        wanted = inspect.signature(encode).parameters
        output = encode(**{name: value for name, value in inputs.items() if name in wanted}, return_dict=True)
        return type(output)(**{name: value for name, value in output.items() if name not in _UNUSED_OUTPUTS})

    def _is_image(self, ids: Sequence[int]) -> torch.Tensor:
        return torch.tensor([[int(int(token) == self._image_token) for token in ids]])

    def _rope_positions(self, ids: Sequence[int], inputs: dict[str, Any]) -> Any:
        assert self._rope_index is not None
        tensor, grid = torch.tensor([list(map(int, ids))]), inputs["image_grid_thw"]
        return self._rope_index(tensor, mm_token_type_ids=self._is_image(ids), image_grid_thw=grid)[0]
