"""Reward models and classifiers. Each reads the text through its own tokenizer and chat template."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlhf.config import Config
from rlhf.config.rewards import Reward
from rlhf.engine import plain
from rlhf.engine.head import ValueHead
from rlhf.engine.linear import use_onednn
from rlhf.engine.network import Network, Reading
from rlhf.engine.packed import Pair
from rlhf.engine.probe import context_length, probe
from rlhf.errors import UserError
from rlhf.models.loading import load_scorer, load_tokenizer, quietly
from rlhf.models.runner import Runner, fuses
from rlhf.records import Completion, Message
from rlhf.runtime.ranks import Ranks


def encode(tokenizer: Any, prompt: str | list[Message], completion: str, max_length: int | None) -> list[int]:
    """Long text loses its start, since the answer is at its end."""
    templated = not isinstance(prompt, str) and bool(tokenizer.chat_template)
    if isinstance(prompt, str):
        text = prompt + completion
    elif templated:
        text = tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": completion}], tokenize=False)
    else:
        text = "\n\n".join([*(str(message["content"]) for message in prompt), completion])
    tokenizer.truncation_side = "left"
    return tokenizer.encode(text, add_special_tokens=not templated, truncation=bool(max_length), max_length=max_length)


def scored_pair(ids: list[int], pad: int | None) -> Pair:
    """A pair whose one reading is where transformers takes a decoder's score: at the last token that is no padding."""
    end = next((end for end in range(len(ids), 0, -1) if ids[end - 1] != pad), 1)
    return ids[:end] or [pad or 0], [0]


class _Classifier(Network):
    """Any classifier on its stock forward, with its own pooling."""

    def forward(self, reading: Reading) -> dict[str, Tensor]:
        pad = self.model.config.get_text_config().pad_token_id
        batch = plain.padded([ids for ids, _ in reading.pairs], self.device, pad=pad or 0)
        return {"values": self.model(**batch).logits.float()}


class RewardModel:
    def __init__(self, reward: Reward, config: Config, ranks: Ranks) -> None:
        self.tokenizer, model = load_tokenizer(reward), load_scorer(reward, ranks.dtype)
        self.label = _label(reward, model.config)
        self.exclusive = model.config.num_labels > 1 and model.config.problem_type != "multi_label_classification"
        limits = [reward.max_length, context_length(model.config), self.tokenizer.model_max_length]
        self.max_length = min((limit for limit in limits if limit and limit < 10**9), default=None)
        self.pad = model.config.get_text_config().pad_token_id
        self.is_decoder = type(getattr(model, "score", None)) is torch.nn.Linear
        if config.memory.frozen == "device":
            model.to(ranks.device)
        if self.is_decoder:
            model.score.__class__ = ValueHead
            with quietly():
                network = probe(Network(model.base_model, model.score, fuses(config, ranks)))
        else:
            use_onednn(model)
            network = _Classifier(model)
        self.runner = Runner(network, config, ranks, config.update.max_tokens, placement=config.memory.frozen)

    def score(self, completions: Sequence[Completion]) -> list[float]:
        texts = [encode(self.tokenizer, each.prompt.content, each.text, self.max_length) for each in completions]
        pairs = [scored_pair(ids, self.pad if self.is_decoder else None) for ids in texts]
        logits = self.runner.read(Reading(pairs))["values"]
        if self.label is None:
            return logits[:, 0].tolist()
        return (logits.softmax(-1) if self.exclusive else logits.sigmoid())[:, self.label].tolist()


def _label(reward: Reward, config: Any) -> int | None:
    indices = {name: int(index) for index, name in config.id2label.items()}
    if reward.label not in indices and (reward.label or config.num_labels > 1):
        raise UserError(f"rewards: {reward.model} has the labels {', '.join(indices)}; name one of them with label")
    return indices.get(reward.label)
