"""Turning conversations into tokens, and a chat model's output back into an answer.

Nothing here is written for one model family. genexp learns how a family marks its reasoning, its tool calls and the
end of a turn by rendering probes with its chat template. A probe is a small conversation of placeholder words.
"""
