"""Checks that the implementations agree, times them, and prints Markdown tables."""

import argparse
import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

import iou_ext
from bench.case import Case, Suite
from bench.timing import time_interleaved

Suites = dict[str, Callable[[str], Suite]]


def find_suites() -> Suites:
    """Each module of this package may list suites in a dict `SUITES`."""
    os.environ.setdefault("YOLO_OFFLINE", "1")
    suites: Suites = {}
    for path in sorted(Path(__file__).parent.glob("[!_]*.py")):
        try:
            suites |= getattr(importlib.import_module(f"bench.{path.stem}"), "SUITES", {})
        except ModuleNotFoundError as error:
            print(f"Skipped bench.{path.stem}: {error}.")
    return suites


def parse_arguments(suites: Suites) -> argparse.Namespace:
    listing = "\n".join(f"  {name:23} {suite.__doc__}" for name, suite in suites.items())
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "suites", nargs="+", metavar="suite[:REGEX]", help="a suite, or its cases that match"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", metavar="REGEX", help="the same for every suite")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--warm",
        nargs=2,
        type=int,
        metavar=("I", "N"),
        help="time nothing, and check every Nth case from the Ith, to fill the compiler's cache",
    )
    arguments = parser.parse_args()
    if unknown := {suite.partition(":")[0] for suite in arguments.suites} - set(suites):
        parser.error(f"unknown suites {sorted(unknown)}; choose from {list(suites)}")
    return arguments


def time_case(name: str, case: Case) -> int:
    """Prints the case's table row, and returns how many goals it missed."""
    times = time_interleaved(case.get_implementations(), case.inputs)
    results = [goal(times) for goal in case.goals]
    cells = (
        name,
        f"{times['iou_ext'] * 1e6:.1f}",
        f"{case.bytes_moved / times['iou_ext'] / 1e9:.1f}" if case.bytes_moved else "",
        ", ".join(
            f"{other} {time * 1e6:.1f}" for other, time in times.items() if other != "iou_ext"
        ),
        "; ".join(text if is_met else f"**missed:** {text}" for is_met, text in results),
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return sum(not is_met for is_met, _ in results)


def main() -> int:
    suites = find_suites()
    arguments = parse_arguments(suites)
    torch.set_num_threads(arguments.threads)
    hardware = f"{iou_ext.build_info()['cpu']}, {arguments.threads} threads"
    if arguments.device == "cuda":
        hardware = torch.cuda.get_device_name()
    print(f"torch {torch.__version__}, {hardware}. Medians in µs.")

    cases = [
        (suite, name, make_case)
        for suite, _, pattern in (text.partition(":") for text in arguments.suites)
        for name, make_case in suites[suite](arguments.device)
        if re.search(pattern, name) and re.search(arguments.only, name)
    ]
    if arguments.warm:
        cases = cases[arguments.warm[0] :: arguments.warm[1]]
    current_suite, missed_count, failed_count = None, 0, 0
    for suite, name, make_case in cases:
        if suite != current_suite and not arguments.warm:
            current_suite = suite
            print(f"\n### {suite}: {suites[suite].__doc__}\n")
            print("| case | iou_ext | GB/s | others | goals |\n|---|---|---|---|---|")
        torch.compiler.reset()  # or a baseline would first try the guards of earlier cases
        torch.manual_seed(0)
        try:
            case = make_case()
            case.check()
            missed_count += 0 if arguments.warm else time_case(name, case)
        except ModuleNotFoundError as error:
            print(f"| {name} | | | | skipped: {error} |")
        except (AssertionError, RuntimeError):
            failed_count += 1
            print(f"| {name} | | | | **failed** |\n{traceback.format_exc()}")
        torch.cuda.empty_cache()
    print(f"\n{len(cases)} cases, {failed_count} failed, {missed_count} goals missed.")
    return 1 if failed_count else 0


if __name__ == "__main__":
    sys.exit(main())
