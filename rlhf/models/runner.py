"""Running a network over many sequences: cut into passes, shared among the ranks, and gathered again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf.config.training import Job, Optimizer
from rlhf.engine.batching import default_max_tokens, split
from rlhf.engine.network import Network, Reading
from rlhf.engine.packed import Pair, inputs_of
from rlhf.runtime.frozen import Frozen
from rlhf.runtime.heap import reuse_freed_memory
from rlhf.runtime.learner import Learner, make_learner
from rlhf.runtime.ranks import Ranks

Outputs = dict[str, Tensor]
Loss = Callable[[Outputs, Tensor], tuple[Tensor, Outputs]]
"""(a pass's outputs, its tokens' places in the flat [N]) -> (its share of the loss, more to record for each token)"""
_FILLER: list[Pair] = [([0], [0])]  # Under DeepSpeed every rank must run as many passes as the others.


def fuses(job: Job, ranks: Ranks) -> bool:
    """Flash attention and the decode kernel."""
    return ranks.device.type == "cuda" and job.compile is not False


def compiles(job: Job, ranks: Ranks) -> bool:
    """Compiled layers and CUDA graphs. Beside DeepSpeed they have not run on a GPU, so there they must be asked for."""
    return ranks.device.type == "cuda" and ranks.zero_stage is None if job.compile is None else job.compile


def token_places(lengths: Tensor, rows: Sequence[int] | Tensor) -> Tensor:
    """Where the tokens of `rows` lie in a flat tensor."""
    index = torch.as_tensor(rows, dtype=torch.long)
    starts, sizes = (lengths.cumsum(0) - lengths)[index], lengths[index]
    return torch.repeat_interleave(starts - (sizes.cumsum(0) - sizes), sizes) + torch.arange(int(sizes.sum()))


class Runner:
    """A probed network in its place. It is trained when it has `optimizer` settings. All methods are collective."""

    def __init__(
        self,
        network: Network,
        job: Job,
        ranks: Ranks,
        max_tokens: int | None,
        optimizer: Optimizer | None = None,
        head_lr: float | None = None,
        placement: str = "device",
    ) -> None:
        self.network, self.ranks = network, ranks
        gpu = torch.cuda.get_device_properties(ranks.device).total_memory if ranks.device.type == "cuda" else None
        recompute = job.memory.gradient_checkpointing
        self.max_tokens = max_tokens or default_max_tokens(network.model.config, ranks.dtype.itemsize, recompute, gpu)
        # A pass with no gradient keeps no layer's activations, as a recomputed one keeps few.
        self.max_read_tokens = max_tokens or default_max_tokens(network.model.config, ranks.dtype.itemsize, True, gpu)
        self._compile = compiles(job, ranks)
        network.capturable &= self._compile
        self.learner: Learner | None = None
        self._frozen: Frozen | None = None
        if optimizer is not None:
            self.learner = make_learner(network, optimizer, ranks, head_lr)
        else:
            self._frozen = Frozen(network.cpu() if placement == "cpu" else network, placement, ranks)
        if not gpu:
            reuse_freed_memory()
        hooked = ranks.zero_stage == 3 and (optimizer is not None or placement == "sharded")  # Hooks do not compile.
        network.wrap_layers(self._compile and not hooked, recompute and optimizer is not None)

    @contextmanager
    def whole(self) -> Iterator[Network]:
        """The network with whole weights and no hooks."""
        with self.learner.whole() if self.learner else nullcontext(self.network) as network:
            assert isinstance(network, Network)
            if network is not self.network and self._compile and not (network.is_compiled or network.plain_because):
                network.wrap_layers(self._compile, recompute=False)
            yield network

    @torch.no_grad()
    def read(self, reading: Reading) -> Outputs:
        """The outputs at every completion token, flat, on the CPU."""
        with self._frozen.ready() if self._frozen else nullcontext(self.learner) as forward:
            return self._each_pass(forward, reading, None, 1)

    def accumulate(self, reading: Reading, loss: Loss, together: int = 1) -> Outputs:
        """Like `read`, and adds the loss's gradient to the learner. Runs of `together` pairs stay in one pass."""
        return self._each_pass(self.learner, reading, loss, together)

    def _each_pass(self, forward: Any, reading: Reading, loss: Loss | None, together: int) -> Outputs:
        pairs, ranks = reading.pairs, self.ranks
        lengths = torch.tensor([len(ids) for _, ids in pairs])
        units = [list(map(inputs_of, pairs[start : start + together])) for start in range(0, len(pairs), together)]
        limit = self.max_read_tokens if loss is None and not self.network.plain_because else self.max_tokens
        passes = split(units, limit, ranks.count, not self.network.plain_because)[ranks.index :: ranks.count]

        def run(chosen: list[int], last: bool) -> tuple[Tensor, Outputs]:
            """Its graph ends with it. The nodes of an old one would lie in the way of the next pass's activations."""
            rows = [unit * together + offset for unit in chosen for offset in range(together)]
            places = token_places(lengths, rows)
            outputs = forward(replace(reading, pairs=[pairs[row] for row in rows] or _FILLER))
            outputs = {name: output[: len(places)] for name, output in outputs.items()}
            if loss is not None and self.learner is not None:
                share, recorded = loss(outputs, places)
                self.learner.backward(share, last)
                outputs |= recorded
            return places, {name: output.detach() for name, output in outputs.items()}

        mine = [run(chosen, number == len(passes)) for number, chosen in enumerate(passes, 1)]
        joined = {name: torch.cat([outputs[name] for _, outputs in mine]).cpu() for name in mine[0][1]}
        everyone = ranks.gather((torch.cat([places for places, _ in mine]), joined))
        order = torch.cat([places for places, _ in everyone]).argsort()
        return {name: torch.cat([outputs[name] for _, outputs in everyone])[order] for name in joined}
