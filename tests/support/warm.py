"""Imported by the fork server, so that no rank repeats what transformers does on first use."""

import gc
import importlib
from contextlib import suppress

import transformers
from transformers import conversion_mapping

from genexp.runs import provenance

for name in ("GPT2LMHeadModel", "LlamaForCausalLM", "BertModel", "AutoModelForCausalLM", "AutoProcessor"):
    getattr(transformers, name)
conversion_mapping.get_checkpoint_conversion_mapping("llama")
importlib.import_module("transformers.models.auto.tokenization_auto")
with suppress(ImportError):
    importlib.import_module("openai.resources")
provenance._distributions_by_module()  # It reads the list of files of every installed package.
gc.freeze()  # or each rank's collector would walk, and so copy, all that it shares with the server
