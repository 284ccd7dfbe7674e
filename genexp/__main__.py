"""`python -m genexp`: a Hydra run, or one of the commands that work on run folders."""

import signal
import sys

from genexp.app import commands
from genexp.core.errors import GenexpError
from genexp.tracking import console


def main() -> int:
    arguments = sys.argv[1:]
    console.set_up()
    try:
        if arguments and arguments[0] in commands.NAMES:
            commands.run(arguments)
        else:
            from genexp.app.hydra_app import run_app

            run_app(arguments)
    except GenexpError as error:
        console.error(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
