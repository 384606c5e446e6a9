"""Write the installation report of pip, read from standard input, to the constraints file named by the argument."""

import json
import sys
from pathlib import Path

packages = [item["metadata"] for item in json.load(sys.stdin)["install"] if not item["is_direct"]]
# A local version such as torch's +cpu is left out, so that the pin matches every build.
pins = sorted(f"{package['name'].lower()}=={package['version'].partition('+')[0]}\n" for package in packages)
Path(sys.argv[1]).write_text("".join(["# The versions that `make` installs. Written by `make lock`.\n", *pins]))
