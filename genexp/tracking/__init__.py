"""Where a run reports as it goes: its folder, the console and wandb."""
