"""`make soak`: kill a sharded run at seeded random moments, resume it each time, and compare it with a whole run."""

import argparse
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from genexp.runs.folder import RunFolder
from tests.support.commands import command, started
from tests.support.jobs import alive, wait_until
from tests.support.weights import assert_same_weights, without_timings

_STEPS_PER_KILL = 12


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator = random.Random(options.seed)
    job = ["+experiment=smoke", "wandb.mode=disabled", "model.config.resid_pdrop=0.1", "trainer.logging_steps=1"]
    job += [
        f"trainer.max_steps={_STEPS_PER_KILL * (options.kills + 2)}",
        "trainer.eval_steps=4",
        "trainer.save_steps=3",
    ]
    job += ["trainer.save_total_limit=2", "resume=auto"]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GENEXP_CACHE"] = folder
        whole, killed = RunFolder(Path(folder, "whole")), RunFolder(Path(folder, "killed"))
        command(*job, "hydra.run.dir=whole", cwd=folder, timeout=3600, cold=True)
        for number in range(1, options.kills + 1):
            step = _STEPS_PER_KILL * number - generator.randrange(_STEPS_PER_KILL)
            victim, delay = generator.choice(["the parent", "one rank", "every process"]), generator.uniform(0, 0.3)
            _kill_after(job, killed, step, delay, victim)
            unfinished = " during a save" if any((killed / "checkpoints").glob(".checkpoint-*")) else ""
            print(f"kill {number}: {victim}, after step {killed.events()[-1]['step']}{unfinished}", flush=True)
        command("resume=killed", cwd=folder, timeout=3600, cold=True)
        assert_same_weights(killed, whole)
        if list(map(without_timings, killed.events())) != list(map(without_timings, whole.events())):
            sys.exit("The weights are equal, but metrics.jsonl differs.")
        print(f"After {options.kills} kills, the weights and all {len(whole.events())} events equal the whole run's.")


def _kill_after(job: list[str], run: RunFolder, step: int, delay: float, victim: str) -> None:
    step = max([step, *(event["step"] + 1 for event in run.events())])
    with started(*job, f"hydra.run.dir={run.path.name}", cwd=run.path.parent, cold=True) as parent:
        wait_until(lambda: parent.poll() is not None or any(event["step"] >= step for event in run.events()))
        time.sleep(delay)
        if parent.poll() is not None:
            sys.exit(f"The run ended before it could be killed:\n{(run.path.parent / 'output').read_text()}")
        ranks = parent.children()
        for process in {"the parent": [parent], "one rank": ranks[-1:], "every process": [*ranks, parent]}[victim]:
            process.kill()
        parent.wait(30)
        wait_until(lambda: not alive(ranks), 30)


if __name__ == "__main__":
    main()
