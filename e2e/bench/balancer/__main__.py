"""`python -m e2e.bench.balancer [latency] [backlog] [cost]`: one repeat."""

import sys

from e2e.bench.balancer import measure

for contender, values in measure(*sys.argv[1:]).items():
    for name, value in values.items():
        print(f"{contender:40} {name:60} {value:.3g}")
