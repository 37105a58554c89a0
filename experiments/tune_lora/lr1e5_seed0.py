"""One member of the sweep in sweeps/tune_lora.yaml. Override any field: `lr1e5_seed0.py beta=0.2`."""

from dataclasses import replace

from common import DEFAULT, build

from executor import main

if __name__ == "__main__":
    main(build, replace(DEFAULT, lr=1e-5, seed=0))
