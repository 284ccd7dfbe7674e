"""Counts of decoding at real size on the simulated GPU: `python -m benchmarks.simulated [8B] [70B]`.

Nothing is computed and nothing is timed. Each answer ends at a length that is chosen beforehand.
"""

import argparse
import gc
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

from tests import simulated_cuda

GB = 1 << 30
LIMIT = 32768
PROMPT_TOKENS = 100
_HEADS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}


class Size(NamedTuple):
    architecture: str
    ranks: int
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int


SIZES = {"8B": Size("qwen3", 1, 151936, 4096, 12288, 36, 32), "70B": Size("llama", 8, 128256, 8192, 28672, 80, 64)}


class Counts(NamedTuple):
    passes: int
    """Forward passes of any kind, and replays of a graph."""
    rows: int
    """The most rows in flight."""
    pages: int
    cache_gb: float
    beside_gb: float
    """The peak memory beyond the weights and the KV cache."""
    captures: int
    syncs: int
    exchanged: Counter[str]


def model_of(size: Size) -> Any:
    """Return a bfloat16 model on the simulated GPU. With several ranks, this process holds the first one's shard."""
    import torch
    import transformers
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    config = transformers.AutoConfig.for_model(
        size.architecture,
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        **_HEADS,
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if size.ranks > 1:
        os.environ.update(SIMULATED_CUDA_FAKE_RANKS="1", WORLD_SIZE=str(size.ranks))
        torch.distributed.init_process_group("nccl")
        mesh = init_device_mesh("cuda", (size.ranks,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    return model.to_empty(device="cuda")


def counted(model: Any, lengths: Sequence[int], limit: int) -> Counts:
    """Generate answers of these lengths on this rank, and return what that took."""
    import numpy as np

    from genexp.backends.local import LocalBackend
    from genexp.backends.packed.decode_step import DecodeStep
    from genexp.codecs.kinds import codec_for
    from genexp.core.requests import Encoded, Generate
    from genexp.models.tiny import tiny_tokenizer
    from tests.support.collectives import counted_collectives
    from tests.support.lengths import answers_of

    device = simulated_cuda.installed()
    random_ids = np.random.default_rng(0).integers(0, 256, (len(lengths), PROMPT_TOKENS))
    prompts = [Encoded(ids=ids, index=index) for index, ids in enumerate(sorted(random_ids, key=list))]
    passes, row_counts, cache_sizes, advance = [], [], set(), DecodeStep.advance

    def recorded(step: DecodeStep, rows: Sequence[Any], *arguments: Any) -> Any:
        tokens = advance(step, rows, *arguments)
        row_counts.append(len(rows))
        cache_sizes.add((step._cache.pages, sum(2 * keys.nbytes for keys, _ in step._cache.layers.values())))
        return tokens

    gc.collect()
    with (
        # The fake ranks would copy every shard, which only fills this machine's memory.
        mock.patch("torch.distributed.all_gather_single", lambda *_, **__: None),  # noqa: PT008  A mock keeps them.
        LocalBackend(model, codec_for(model, tiny_tokenizer()), "auto", 0).serve("", "auto", lambda _: None) as handle,
        model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)),
        mock.patch.object(DecodeStep, "advance", recorded),
        answers_of(lengths),
        counted_collectives() as exchanged,
    ):
        device.reset()
        weights = device.live_bytes
        handle.generate(prompts, Generate(max_new_tokens=limit))
    pages, cache_bytes = max(cache_sizes)
    return Counts(
        passes=len(passes) + device.graph_replays,
        rows=max(row_counts),
        pages=pages,
        cache_gb=cache_bytes / GB,
        beside_gb=(device.peak_bytes - weights - cache_bytes) / GB,
        captures=device.graph_captures,
        syncs=device.host_syncs,
        exchanged=exchanged,
    )


def measurements(size: Size) -> Iterator[tuple[str, str]]:
    from tests.support.lengths import fewest_steps, ideal_steps, long_tail

    model = model_of(size)
    tight, loose = (counted(model, [16] * 512, limit) for limit in (16, LIMIT))
    yield "KV cache, GB", f"{loose.cache_gb:.1f}"
    yield "Rows in flight", str(loose.rows)
    yield "Peak beside the weights and the cache, GB", f"{loose.beside_gb:.1f}"
    yield "Passes for 512 answers of 16 tokens: limit 32,768 / limit 16", f"{loose.passes} / {tight.passes}"
    if size.ranks > 1:  # Without graphs, simulating a long tail would take hours.
        gathers, votes, gathered = (loose.exchanged[name] for name in ("all-gathers", "votes", "bytes"))
        yield "There: all-gathers / votes per pass", f"{gathers / loose.passes:.0f} / {votes / loose.passes:.0f}"
        yield "There: GB gathered per generated token", f"{gathered / GB / (512 * 16):.2f}"
        return
    lengths = long_tail(500, 2000, LIMIT, seed=1)
    tail = counted(model, lengths, LIMIT)
    sizes = (PROMPT_TOKENS, tail.pages, 256, 512)
    ideal, bound = ideal_steps(sorted(lengths, reverse=True), *sizes), fewest_steps(lengths, *sizes)
    yield "Passes for a long tail / ideal scheduler / lower bound", f"{tail.passes:,} / {ideal:,} / {bound:,.0f}"
    yield "There: graph captures", str(tail.captures)
    yield "There: host syncs per pass", f"{tail.syncs / tail.passes:.2f}"
    yield "There: peak beside the weights and the cache, GB", f"{tail.beside_gb:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES), help="8B, 70B or both")
    names = parser.parse_args().sizes
    simulated_cuda.install(memory_gb=80, dry=True)
    for name in SIZES:
        if name in names:
            for what, count in measurements(SIZES[name]):
                print(f"{name} | {what} | {count}", flush=True)


if __name__ == "__main__":
    main()
