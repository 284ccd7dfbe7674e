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


def wandb_uploads(run, name):
    """The rows of each upload of a table."""
    (folder,) = (run / "wandb").glob("offline-run-*")
    paths = [path for each in wandb_records(run)["history"] if (path := each["item"].get(f"{name}.path"))]
    tables = [json.loads((folder / "files" / path).read_text()) for path in paths]
    return [[dict(zip(table["columns"], row, strict=True)) for row in table["data"]] for table in tables]


def wandb_table(run, name):
    return [row for upload in wandb_uploads(run, name) for row in upload]
