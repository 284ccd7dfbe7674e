"""Imported by the fork server, so that no rank repeats what transformers and genexp do on first use."""

import gc
import importlib
from contextlib import suppress

import transformers
from transformers import conversion_mapping

from genexp.data import generated
from genexp.runs import provenance
from genexp.runs.config import parse_config
from tests.support import jobs

for name in ("GPT2LMHeadModel", "LlamaForCausalLM", "BertModel", "AutoModelForCausalLM", "AutoProcessor"):
    getattr(transformers, name)
conversion_mapping.get_checkpoint_conversion_mapping("llama")
importlib.import_module("transformers.models.auto.tokenization_auto")
with suppress(ImportError):
    importlib.import_module("openai.resources")
parse_config(jobs.merged(jobs.TINY_JOB, jobs.EVALUATORS))
generated.rows("generated:dates", "test", seed=0)
provenance._imported_packages()  # It reads the metadata of every installed package.
gc.freeze()  # or each rank's collector would walk, and so copy, all that it shares with the server
