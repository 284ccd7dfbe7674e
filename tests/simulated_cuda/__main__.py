"""Runs Python with the simulated device in every process that imports torch."""

import argparse
import json
import os
import sys
from pathlib import Path

parser = argparse.ArgumentParser("python -m tests.simulated_cuda", description=__doc__, allow_abbrev=False)
parser.add_argument("--dry", action="store_true", help="allocate floating-point results, and don't compute them")
parser.add_argument("--memory-gb", type=float, default=80, metavar="N", help="of each card, in GiB (80)")
parser.add_argument("--gpus", type=int, default=1, metavar="N", help="how many cards there are (1)")
parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
parser.add_argument("script", nargs=argparse.REMAINDER, help="or a script and its arguments")
settings = vars(parser.parse_args())
module, script = settings.pop("module"), settings.pop("script")
if not (module or script):
    parser.error("give `-m module` or a script")

paths = [str(Path(__file__).resolve().with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ.update(SIMULATED_CUDA=json.dumps(settings), PYTHONPATH=os.pathsep.join(filter(None, paths)))
os.execv(sys.executable, [sys.executable, *(["-m", *module] if module else []), *script])
