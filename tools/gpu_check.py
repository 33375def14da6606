"""Builds for the GPU at hand, tests, sanitizes and times the kernels there, and writes a report.

It needs no network: the build requirements and the `test` extra must already be installed. Tests
and benchmarks of a framework that is missing are skipped with a note.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PYTHON = shlex.quote(sys.executable)
PYTEST = f"{PYTHON} -m pytest -q -p no:cacheprovider --tb=short"
WORKER_COUNT = max(1, min((os.cpu_count() or 1) // 3, 6))
DESCRIBE_GPU = "import torch; print(torch.cuda.get_device_name(), 'torch', torch.__version__)"

# Cases with a torch.compile baseline, which is compiled ahead, while the tests run.
COMPILED_CASES = [
    "step:^(giou|ciou) (64|65536|16777216)",
    "pairwise:^iou 1000x|^giou 16x",
    "variants:^(siou|WiseIoULoss) 16777216",
    "rotated:100x|20000$",
]
EAGER_CASES = [
    *("bandwidth:^[gc]iou", "match", "task_aligned", "linear_assignment", "hungarian"),
    *("yolo_criterion", "yolo_step:16x60", "transformers", "transformers_step"),
    *("torchvision_assignment", "torchvision_loss", "torchvision_step"),
]
# Every operator through its contract; and the kernels at each boundary of a warp, block and tile.
SANITIZED_TESTS = {
    "operators": "tests/test_operator_contract.py tests/ops/test_loss.py "
    "tests/ops/test_pairwise.py "
    "-k 'gpu and (test_reference or strides_change or empty_batch or lengths or test_sizes)'",
    "assigners": "tests/ops/test_match.py tests/ops/test_task_aligned.py "
    "tests/ops/test_hungarian.py tests/ops/test_linear_assignment.py "
    "-m 'not torch_integration' -k 'gpu and not (label or memory)'",
}


class Result(NamedTuple):
    name: str
    command: str
    passed: bool
    seconds: float
    output: str

    def summarize(self) -> str:
        return f"{self.name}: {'passed' if self.passed else 'FAILED'} in {self.seconds:.0f} s"


def run_command(name: str, command: str, timeout: int) -> Result:
    start = time.monotonic()
    process = subprocess.run(
        ["timeout", "--verbose", str(timeout), "sh", "-c", command],
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return Result(name, command, process.returncode == 0, time.monotonic() - start, process.stdout)


def list_sanitizer_commands() -> dict[str, str]:
    # With torch's caching allocator, an overrun would land in valid memory. torch provokes some
    # API errors, and handles them.
    sanitizer = (
        "OMP_NUM_THREADS=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer "
        "--error-exitcode 1 --report-api-errors no"
    )
    # initcheck must watch torch's kernels too, or it would not see them write our inputs.
    filters = {
        "memcheck": "--kernel-name kns=iou",
        "racecheck": "--kernel-name kns=iou",
        "initcheck": "",
    }
    return {
        f"{tool} of {group}": f"{sanitizer} --tool {tool} {kernel_filter} {PYTEST} -x {tests}"
        for tool, kernel_filter in filters.items()
        for group, tests in SANITIZED_TESTS.items()
    }


def list_stages(site: str, arguments: argparse.Namespace) -> list[dict[str, str]]:
    """The commands of one stage run in parallel. The benchmark has the machine to itself."""
    install = f"{PYTHON} -m pip install -q --no-index --no-deps --no-build-isolation"
    install += f" --ignore-requires-python --target {site} ."
    benchmark = f"{PYTHON} -m bench --device cuda"
    single_thread = "OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1"
    warm = f"{single_thread} {benchmark} {shlex.join(COMPILED_CASES)}"
    selection = shlex.quote(arguments.tests)
    checks = {
        "self-check": f"{PYTHON} -m iou_ext",
        "tests": f"OMP_NUM_THREADS=1 {PYTEST} -rfs -k {selection} -n {WORKER_COUNT}",
        **({} if arguments.no_sanitizer else list_sanitizer_commands()),
    }
    if not arguments.bench:
        checks |= {f"compile baselines {i}": f"{warm} --warm {i} 4" for i in range(4)}
    # Choices that the compiler timed on a busy GPU would handicap the baselines.
    retune = "find $TORCHINDUCTOR_CACHE_DIR -name '*.best_config' -delete"
    cases = shlex.join(arguments.bench or COMPILED_CASES + EAGER_CASES)
    return [
        {
            "GPU": f'nvidia-smi -L && nvcc --version | tail -2 && {PYTHON} -c "{DESCRIBE_GPU}"',
            "build": f"IOU_EXT_CUDA=1 TORCH_CUDA_ARCH_LIST=native {install}",
        },
        checks,
        {"benchmark": f"{retune}; {benchmark} {cases}"},
    ]


def format_report(commit: str, results: list[Result]) -> str:
    sections = [f"# GPU check of {commit}"]
    for result in results:
        transcript = f"```\n$ {result.command}\n{result.output[-60_000:]}```"
        sections += [
            f"## {result.summarize()}",
            result.output if result.name == "benchmark" else transcript,
        ]
    return "\n\n".join(sections) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--commit", help="the name of this tree, if it is not a git checkout")
    parser.add_argument("--tests", default="gpu and not pretrained", help="pytest's -k expression")
    parser.add_argument("--no-sanitizer", action="store_true")
    parser.add_argument("--bench", nargs="+", help="benchmark suites, in place of the default ones")
    parser.add_argument("--timeout", type=int, default=220, help="seconds that a command may take")
    arguments = parser.parse_args()
    commit = arguments.commit or subprocess.getoutput(f"git -C '{ROOT}' describe --always --dirty")

    results: list[Result] = []
    with tempfile.TemporaryDirectory() as site:
        os.environ["PYTHONPATH"] = os.pathsep.join([site, os.environ.get("PYTHONPATH", "")])
        os.environ["PYTHONUNBUFFERED"] = "1"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = site
        for stage in list_stages(site, arguments):
            with ThreadPoolExecutor(len(stage)) as pool:
                futures = [
                    pool.submit(run_command, *item, arguments.timeout) for item in stage.items()
                ]
                for future in as_completed(futures):
                    results.append(future.result())
                    print(results[-1].summarize(), flush=True)
                    arguments.report.write_text(format_report(commit, results))
            if not all(result.passed for result in results[:2]):  # no GPU, or nothing built
                break
    print(f"The report is in {arguments.report}")
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
