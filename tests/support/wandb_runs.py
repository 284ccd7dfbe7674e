"""Reading an offline wandb run back."""

import json
import subprocess
import sys
from collections import defaultdict


def wandb_records(run):
    """The records of a job's only wandb run, by type."""
    (folder,) = (run / "wandb").glob("offline-run-*")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(folder)]
    records = defaultdict(list)
    for record in map(json.loads, subprocess.check_output(command, text=True).splitlines()):
        records[record["type"]].append(record[record["type"]])
    return records


def wandb_summary(records):
    return {key: value for each in records["summary"] for key, value in each.get("update", {}).items()}


def wandb_table(run, name):
    records = wandb_records(run)
    (folder,) = (run / "wandb").glob("offline-run-*")
    table = json.loads((folder / "files" / wandb_summary(records)[f"{name}.path"]).read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
