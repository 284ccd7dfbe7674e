"""From examples to tokens and back. Training and evaluation share these, so they can't drift apart."""
