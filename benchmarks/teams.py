"""Three teams stream through nginx and Redis while a token and the certificates are replaced.

python -m benchmarks.teams [--groups 5000]
"""

import argparse
import sys

from harness.teams import shared_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=5000)
    run = shared_run(parser.parse_args().groups)
    print(f"{run.sent:,} groups sent, {run.served:,} served with the right values")
    for attempt, refused in run.refused.items():
        print(f"{attempt}: {'refused' if refused else 'NOT REFUSED'}")
    for row in sorted(run.panel.keys() | run.counted.keys()):
        print(*row, f"panel {run.panel.get(row, 0):,.0f}, evaluator {run.counted.get(row, 0):,}")
    sys.exit(
        not (run.sent == run.served and all(run.refused.values()) and run.panel == run.counted)
    )


if __name__ == "__main__":
    main()
