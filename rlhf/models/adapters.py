"""LoRA. Each role is a module tree of its own over the one base's storage, so no adapter is ever switched."""

import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from rlhf.config.base import Source
from rlhf.config.training import Lora
from rlhf.errors import UserError
from rlhf.models.loading import cast, with_adapter


def adapt(model: Any, lora: Lora, base: Source, causal: bool, seed: int) -> Any:
    """Freezes `model` and puts an adapter into it: `lora.adapter` for a policy, or a new one that changes nothing."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    dtype = model.dtype
    if causal and lora.adapter:
        adapted = with_adapter(model, base.model_copy(update={"model": lora.adapter}))
    else:
        settings = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=list(lora.targets) if lora.targets else "all-linear",
            task_type="CAUSAL_LM" if causal else None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                adapted = get_peft_model(model, settings)
            except ValueError as error:
                part = base.model if causal else f"the critic, which is {base.model} without its LM head"
                raise UserError(f"lora.targets does not fit {part}: {error!s:.300}") from error
    settings = adapted.peft_config["default"]
    settings.base_model_name_or_path, settings.revision = base.model, base.revision
    model = cast(adapted.get_base_model(), dtype).eval()  # peft leaves the adapter's dropout on.
    for weight in model.parameters():
        if weight.requires_grad:  # An adapter may train the base's biases, whose storage other roles share.
            weight.data = weight.data.clone()
    return model


def save_adapter(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    from peft import get_peft_model_state_dict

    settings = copy.copy(model.peft_config["default"])
    settings.inference_mode = True
    settings.save_pretrained(folder)
    tensors = get_peft_model_state_dict(model, state, save_embedding_layers=False)
    named = {f"base_model.model.{name}": tensor.detach().cpu().clone() for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})
