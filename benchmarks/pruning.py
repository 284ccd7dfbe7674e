"""A real sweep of eight learning rates, with and without `prune.after`. It counts training steps, not seconds.

Jobs run one after another, so a job's only rivals are those before it, and the order matters. The target, the same
winner in half the steps, is for the shuffled order, which stands for a user who doesn't know where the best rate lies.
"""

import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from genexp.reporting.ranking import rank
from genexp.reporting.summary import summarise_jobs
from tests.support.commands import command

COLUMNS = "Order|prune.after|Steps|Of the full sweep|Pruned jobs|Winner|Same winner"

_RATES = ("3e-5", "1e-4", "3e-4", "1e-3", "3e-3", "1e-2", "3e-2", "1e-1")
_ORDERS = {"shuffled": random.Random(0).sample(_RATES, len(_RATES)), "falling": _RATES[::-1], "rising": _RATES}
_PRUNE_AFTER = 20
_EXPERIMENT = (
    "+experiment=smoke",
    "fsdp=none",
    "launch.device=cpu",
    "launch.threads=1",
    "wandb.mode=disabled",
    "data.limit=3200",
    "trainer.per_device_train_batch_size=16",
    "trainer.max_steps=200",
    "trainer.eval_steps=10",
    "trainer.save_steps=200",
    "select=heldout/loss",
    "eval.heldout.data.limit=128",
    "~eval.dates",
)


class _Sweep(NamedTuple):
    steps: int
    pruned_jobs: int
    winner: str | None


def rows() -> Iterator[list[object]]:
    """Yield a table row for the full sweep, and one for each order with pruning."""
    full = _sweep(_RATES, prune_after=None)
    yield ["any", "", full.steps, "100%", full.pruned_jobs, full.winner, ""]
    for order, rates in _ORDERS.items():
        sweep = _sweep(rates, _PRUNE_AFTER)
        share = f"{sweep.steps / full.steps:.0%}"
        same_winner = "yes" if sweep.winner == full.winner else "no"
        yield [order, _PRUNE_AFTER, sweep.steps, share, sweep.pruned_jobs, sweep.winner, same_winner]


def _sweep(rates: Sequence[str], prune_after: int | None) -> _Sweep:
    overrides = [f"trainer.learning_rate={','.join(rates)}", f"prune.after={prune_after or 'null'}"]
    with tempfile.TemporaryDirectory() as folder:
        command("-m", *_EXPERIMENT, *overrides, "hydra.sweep.dir=sweep", cwd=folder, timeout=3600)
        ranking = rank(summarise_jobs(Path(folder, "sweep")))
    return _Sweep(
        steps=sum(job.step or 0 for job in ranking.jobs),
        pruned_jobs=sum(job.status == "pruned" for job in ranking.jobs),
        winner=ranking.settings[0].overrides["trainer.learning_rate"],
    )
