"""Print pip constraints that hold every dependency in `setup.cfg` at its lower bound."""

import configparser
from pathlib import Path

setup = configparser.ConfigParser()
setup.read(Path(__file__).parent.parent / "setup.cfg")
requirements = " ".join([setup["options"]["install_requires"], *setup["options.extras_require"].values()]).split()
print("\n".join(sorted({requirement.replace(">=", "==") for requirement in requirements if ">=" in requirement})))
