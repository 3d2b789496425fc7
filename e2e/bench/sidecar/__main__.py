"""`python -m e2e.bench.sidecar`: one repeat, as a table."""

from e2e.bench.sidecar import measure

results = measure()
print(f"{'':28}", *(f"{contender:>10}" for contender in results))
for name in dict.fromkeys(name for values in reversed(results.values()) for name in values):
    cells = (f"{values[name]:.2f}" if name in values else "" for values in results.values())
    print(f"{name:28}", *(f"{cell:>10}" for cell in cells))
