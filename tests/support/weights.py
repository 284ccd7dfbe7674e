"""Comparing what runs left behind."""

import torch
from safetensors.torch import load_file

_TIMINGS = ("seconds", "per_second", "run/")


def exported_weights(run):
    (path,) = (run / "model").glob("*.safetensors")
    return load_file(path)


def assert_same_weights(run, other, atol=0.0):
    torch.testing.assert_close(exported_weights(run), exported_weights(other), rtol=0, atol=atol)


def losses(run):
    return [event["train/loss"] for event in run.events() if "train/loss" in event]


def curve(run, metric):
    return {event["step"]: event[f"eval/{metric}"] for event in run.events() if f"eval/{metric}" in event}


def without_timings(event):
    return {key: value for key, value in event.items() if not any(word in key for word in _TIMINGS)}


def sampled(run, instance, step, column="prediction"):
    return [row[column] for row in run.samples(instance, step)]
