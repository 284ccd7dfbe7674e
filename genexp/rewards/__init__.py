"""Evaluators as rewards for TRL, so that what is trained for and what is measured are one definition."""
