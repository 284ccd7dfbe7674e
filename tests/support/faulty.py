"""An evaluator that goes wrong on request, loaded as a user's plugin would be."""

import os
import time
from dataclasses import dataclass

from genexp.evaluators.exact_match import ExactMatch


@dataclass(frozen=True, kw_only=True)
class Faulty(ExactMatch):
    fault: str

    def predict(self, model, requests):
        if os.environ.get("RANK") == "1" and self.fault == "raise":
            raise ValueError("the original cause")
        if os.environ.get("RANK") == "1" and self.fault == "hang":
            time.sleep(1000)
        if self.fault == "dawdle":
            time.sleep(1)
        return super().predict(model, requests)

    def compute(self, totals):
        if self.fault == "reduce":
            raise ValueError("the original cause")
        return {}
