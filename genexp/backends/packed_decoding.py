"""Continuous batching: the shared prefix is computed and stored once, and a finished row's place is refilled."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from genexp.backends.batching import Budget, batches
from genexp.backends.packed import LayerRule, PackedModel, Prefill, Prefix, Tree, common_length
from genexp.backends.sampling import Draw, Ending, Sampler

# A shorter prefix saves less than attending to it separately costs.
_SHORTEST_PREFIX = 4


@dataclass
class _Row:
    position: int
    cached: int
    """How many of its tokens after the prefix are in the cache."""
    stream: torch.Generator | None
    tokens: list[int] = field(default_factory=list)


class _Cache:
    """Keys and values for a fixed number of rows. The live rows are always the first ones."""

    def __init__(self, model: PackedModel, length: int, most_rows: int, most_bytes: int) -> None:
        config = model.config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        dtype = (
            torch.get_autocast_dtype(model.device.type) if torch.is_autocast_enabled(model.device.type) else model.dtype
        )
        row_bytes = config.num_hidden_layers * 2 * heads * length * size * dtype.itemsize
        self.length = length
        self.rows = max(1, min(most_rows, most_bytes // row_bytes))
        # Zeros, because a masked position still gets multiplied by its zero weight.
        shape = (config.num_hidden_layers, 2, self.rows, heads, length, size)
        self.states = torch.zeros(shape, dtype=dtype, device=model.device)

    def move(self, source: int, target: int, length: int) -> None:
        self.states[:, :, target, :, :length] = self.states[:, :, source, :, :length]


class _Decode:
    """A pass over the newest token of every live row."""

    def __init__(self, rows: Sequence[_Row], cache: _Cache, prefix: Prefix, device: torch.device) -> None:
        self._cache, self._prefix = cache, prefix
        self.ids, self._offsets = torch.tensor([(row.tokens[-1], row.cached) for row in rows], device=device).T
        self.positions = self._offsets + prefix.length
        self._rows = torch.arange(len(rows), device=device)
        self._length = max(row.cached for row in rows) + 1
        self._age = self.positions[:, None] - torch.arange(prefix.length + self._length, device=device)
        self._hidden: dict[int | None, torch.Tensor] = {}

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: LayerRule) -> torch.Tensor:
        rows, heads, size = key.shape
        keys, values = self._cache.states[rule.layer, :, :rows, :, : self._length]
        keys[self._rows, :, self._offsets] = key.to(keys.dtype)
        values[self._rows, :, self._offsets] = value.to(keys.dtype)
        grouped = (query * rule.scale).reshape(rows, heads, -1, size)
        scores = grouped @ keys.mT
        shared = self._prefix.length
        if shared:
            # All rows meet the prefix in one product, so it is read once and never copied.
            prefix_keys, prefix_values = self._prefix.layers[rule.layer]
            scores = torch.cat([_by_row(_by_head(grouped) @ prefix_keys.mT, rows), scores], dim=-1)
        scores = rule.cap(scores).masked_fill_(self._unseen(rule.window), -torch.inf)
        weights = scores.softmax(dim=-1, dtype=torch.float32).to(values.dtype)
        output = weights[..., shared:] @ values
        if shared:
            output += _by_row(_by_head(weights[..., :shared]) @ prefix_values, rows)
        return output.flatten(1, 2)

    def _unseen(self, window: int | None) -> torch.Tensor:
        if window not in self._hidden:
            unseen = (self._age < 0) | (self._age >= window) if window else self._age < 0
            self._hidden[window] = unseen[:, None, None]
        return self._hidden[window]


def _by_head(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1).flatten(1, 2)


def _by_row(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return tensor.unflatten(1, (rows, -1)).transpose(0, 1)


class PackedDecoder:
    def __init__(self, model: PackedModel, budget: Budget, sampler: Sampler, ending: Ending, new_tokens: int) -> None:
        self._model, self._budget = model, budget
        self._sampler, self._ending, self._new_tokens = sampler, ending, new_tokens

    def run(self, draws: Sequence[Draw], todo: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
        """Yield each draw's position and new tokens as it finishes."""
        # A prompt that was cut has lost the shared prefix, and must not deny it to the others.
        for cut in (True, False):
            positions = [position for position in todo if draws[position].prompt.cut == cut]
            if not positions:
                continue
            positions.sort(key=lambda position: len(draws[position].prompt.ids), reverse=True)
            prompts = [draws[position].prompt.ids for position in positions]
            shared = common_length(prompts, len(prompts[-1]) - 1) if len(prompts) > 1 else 0
            prefix = self._model.prefix(prompts[0][: shared if shared >= _SHORTEST_PREFIX else 0])
            waiting = deque(positions)
            while waiting:
                yield from self._run_one_cache(draws, waiting, prefix)

    def _run_one_cache(
        self, draws: Sequence[Draw], waiting: deque[int], prefix: Prefix
    ) -> Iterator[tuple[int, list[int]]]:
        def needs(position: int) -> int:
            return len(draws[position].prompt.ids) - prefix.length + self._new_tokens

        most_rows = min(self._budget.rows, len(waiting))
        cache = _Cache(self._model, needs(waiting[0]), most_rows, self._budget.cache_bytes)
        live: list[_Row] = []
        while True:
            free = cache.rows - len(live)
            # Once prompts are much shorter, a new cache of the same size holds more rows.
            outgrown = bool(waiting) and cache.rows < most_rows and 2 * needs(waiting[0]) < cache.length
            # Refilling a few rows at a time would run prompts through small, slow passes.
            if waiting and not outgrown and free >= min(len(waiting), max(1, cache.rows // 4)):
                self._admit(draws, [waiting.popleft() for _ in range(min(free, len(waiting)))], live, cache, prefix)
            elif live:
                self._choose(self._model.hidden(_Decode(live, cache, prefix, self._model.device)), live)
                for row in live:
                    row.cached += 1
            else:
                return
            for place in reversed(range(len(live))):
                if self._ending.is_over(live[place].tokens, draws[live[place].position].prompt):
                    yield live[place].position, live[place].tokens
                    last = live.pop()
                    if place < len(live):
                        cache.move(len(live), place, last.cached)
                        live[place] = last

    def _admit(self, draws: Sequence[Draw], new: list[int], live: list[_Row], cache: _Cache, prefix: Prefix) -> None:
        def keep(layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
            room = cache.states[layer, :, len(live) : len(live) + len(keys), :, : keys.shape[2]]
            room[0], room[1] = keys, values

        trees = {position: Tree.line(draws[position].prompt.ids, prefix.length) for position in new}
        # Attention repeats the prefix for each row of a pass, so a long prefix allows fewer rows.
        most_rows = max(1, 8 * self._budget.tokens // max(1, prefix.length))
        hidden = []
        for batch in batches(new, lambda position: len(trees[position].ids), most_rows, self._budget.tokens):
            step = Prefill([trees[position] for position in batch], prefix, self._model.device, keep)
            hidden.append(self._model.hidden(step)[step.last])
            live += [
                _Row(position, len(trees[position].ids), self._sampler.stream(draws[position])) for position in batch
            ]
        self._choose(torch.cat(hidden), live[-len(new) :])

    def _choose(self, hidden: torch.Tensor, rows: Sequence[_Row]) -> None:
        scores = self._sampler.scores(self._model.logits(hidden), [row.stream for row in rows])
        for row, token in zip(rows, scores.argmax(dim=-1).tolist(), strict=True):
            row.tokens.append(token)
