#!/usr/bin/env python
"""Run the real scheduling logic over a simulated fleet, check it, and report how much was useful."""

import argparse
import dataclasses
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.simulation import HOUR, Simulation, World


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in dataclasses.fields(World):
        if field.type in (int, float):
            parser.add_argument(f"--{field.name.replace('_', '-')}", type=field.type, default=field.default)
    simulation = Simulation(World(**vars(parser.parse_args())))
    useful = simulation.run()
    simulation.check()
    print(simulation.world)
    print(f"{simulation.now / HOUR:.0f} simulated hours:", dict(simulation.counts))
    print(f"Every job was committed once. Useful share of accelerator time: {useful:.1%}")


if __name__ == "__main__":
    main()
