"""Run benchmark topics and print their results as Markdown."""

import argparse
import importlib
import pkgutil
import sys

import benchmarks
from benchmarks import harness


def find_topics() -> list[str]:
    """Every public module here but the harness."""
    names = (module.name for module in pkgutil.iter_modules(benchmarks.__path__))
    return sorted(name for name in names if name != "harness" and not name.startswith("_"))


def main() -> int:
    topics = find_topics()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topic", nargs="*", help=f"any of {', '.join(topics)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.topic) - set(topics)):
        parser.error(f"no topic {', '.join(unknown)}; choose from {', '.join(topics)}")

    if arguments.quick:
        print("Quick run: the sizes are tiny and the figures mean nothing.\n")
    agreed = True
    for topic in arguments.topic or topics:
        print(f"## {topic}\n")
        rows = importlib.import_module(f"benchmarks.{topic}").run(arguments.quick)
        agreed &= harness.print_table(rows)
    print(harness.describe_machine())
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
