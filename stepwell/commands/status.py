"""`stepwell status`: list every step in a store, with its state."""

from argparse import Namespace
from collections import Counter
from itertools import repeat

from executor.api import Cost, Store
from stepwell.commands.arguments import add_store_arguments
from stepwell_common.strict_json import strict_json
from stepwell_common.text import count, table

add_arguments = add_store_arguments


def run(args: Namespace) -> int:
    steps = Store(args.store).steps()
    costs = [step["cost"] for step in steps if "cost" in step]
    total = Cost(sum(cost.known for cost in costs), sum(cost.unpriced for cost in costs))
    if args.json:
        steps = [{key: value for key, value in step.items() if key != "cost"} for step in steps]
        print(strict_json({"steps": steps, "cost": {"usd": total.usd, "known_usd": total.known}}))
        return 0
    columns = ["name", "hash", "state", "region", "attempts", "started"]
    columns += ["cost", "detail"] if total.known else ["detail"]
    lines = [[step["name"], step["hash"][:12], *map(step.get, columns[2:], repeat(""))] for step in steps]
    states = ", ".join(f"{n} {state}" for state, n in Counter(step["state"] for step in steps).items())
    print(f"{table([columns, *lines])}\n\n{count(len(steps), 'step')}: {states}")
    print(f"Cost so far: {total}{', since not every attempt had a price' if total.unpriced else ''}.")
    return 0
