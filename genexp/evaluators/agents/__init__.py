"""Inspect's tasks. Inspect itself runs in a worker process, and asks the rank that started it for every turn.

So a tool can't block or crash the rank, and what Inspect changes in a process, such as its logging, its working folder
and its environment, stays out of training. Only `worker/` and `example_task.py` import Inspect.
"""
