"""Runs a command once per list of flags, and prints each exit status and output as JSON.

Arguments: the lists as JSON, and the command's name, by default `train`.
"""

import importlib
import json
import os
import sys
import tempfile

if __name__ == "__main__":
    import tensorflow  # noqa: F401

    command = importlib.import_module(f"tfga.cli.{sys.argv[2] if sys.argv[2:] else 'train'}")

    results = []
    for flags in json.loads(sys.argv[1]):
        with tempfile.TemporaryFile("w+") as output:
            if (child := os.fork()) == 0:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                sys.argv[1:] = flags
                command.main()
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            output.seek(0)
            results.append((status, output.read()))
    print(json.dumps(results))
