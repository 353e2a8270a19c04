"""python -m benchmarks.service [lookups] [lists] [fleet] [memory]"""

import argparse

from benchmarks.service import fleet, lists, lookups, memory

PARTS = {"lookups": lookups.run, "lists": lists.run, "fleet": fleet.run, "memory": memory.run}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
for name in parser.parse_args().parts or PARTS:
    print(f"{name}:", flush=True)
    PARTS.get(name, lambda: parser.error(f"the parts are {', '.join(PARTS)}"))()
