"""The command line, and the processes of a job: a parent that starts and supervises the ranks, and the ranks.

The parent's modules don't import torch at their top, so that a mistake in a config is reported quickly. The parent
still loads torch where it needs it: to count a machine's GPUs, for `mode=preview` and `export`, and under torchrun,
where it is a rank itself.
"""
