"""Runs the benchmarks that are named, or else all that measure speed, and writes their tables into the docs."""

import os
import subprocess
import sys

SPEED = {
    "overhead": "flower.overhead:main",
    "training": "flower.training:main",
    "start-up": "flower.start_up:main",
    "simulate": "flower.simulation:main",
    "rules": "flower.rules:main",
    "compress": "compression.quantizers:speeds",
    "schemes": "compression.schemes:main",
    "measuring": "compression.measuring:main",
    "screening": "detection.speed:main",
    "hearings": "detection.speed:hearings",
    "kernels": "system.kernels:main",
    "growth": "system.growth:main",
    "commands": "system.commands:main",
    "report": "system.report:main",
    "memory": "system.memory:main",
    "scale": "system.scale:main",
    "hosts": "system.simulation:main",
    "interfaces": "system.interfaces:main",
    "own-loop": "system.own_training:costs",
}
# These need no quiet machine, and resume where they were stopped.
STUDIES = {
    "headline": "system.headline:main",
    "examples": "system.own_training:examples",
    "kept-state": "detection.own_training:main",
    "error": "compression.quantizers:errors",
    "accuracy": "compression.accuracy:under_sgd",
    "accuracy-adam": "compression.accuracy:under_adam",
    "konecny": "compression.paper:main",
    "screened-schemes": "compression.screening:main",
    "real-sites": "detection.real_sites:main",
    "rates": "detection.rates:main",
    "long-runs": "detection.long_runs:main",
    "noise-shapes": "detection.calibration:shapes",
    "constants": "detection.constants:main",
    "calibration": "detection.calibration:main",
    "bymi-paper": "detection.paper:main",
    "attacks": "detection.accuracy:main",
    "baselines": "detection.accuracy:baselines",
    "backdoors": "detection.accuracy:backdoors",
    "skewed": "detection.accuracy:skewed",
}
# The others start whole federations, whose processes choose their own threads.
ON_ONE_CORE = ("compression.", "detection.", "flower.rules", "system.kernels")

if __name__ == "__main__":
    known = SPEED | STUDIES
    if unknown := set(sys.argv[1:]) - known.keys():
        sys.exit(f"There is no benchmark called {', '.join(unknown)}; choose from {', '.join(known)}")
    for name in sys.argv[1:] or SPEED:
        print(f"== {name}", flush=True)
        module, function = known[name].split(":")
        threads = {"OMP_NUM_THREADS": "1"} if module.startswith(ON_ONE_CORE) else {}
        program = f"from benchmarks.{module} import {function}; {function}()"
        subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | threads)
