import argparse
import json

from e2e.bench.operator import SIZES, measure_repeats

parser = argparse.ArgumentParser(prog="python -m e2e.bench.operator")
parser.add_argument("--repeats", type=int, default=1)
parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="numbers of resources")
options = parser.parse_args()
print(json.dumps(measure_repeats(options.repeats, tuple(options.sizes)), indent=2))
