"""Reads the GPU code in the installed module: no local memory in float32, and 16-byte accesses."""

import importlib.util
import re
import subprocess
import sys

# The axis-aligned float32 kernels of the IoU family, whose KindSet has no options.
HOT_KERNEL = re.compile(r"(compute_loss_rows|compute_pairwise_\w+)<float, .*KindSet<\d+u, false>")
DENSE_KERNEL = re.compile(r"compute_loss_rows<float, .*Grads\)(\d), true>")


def dump_module(*options: str) -> str:
    module = importlib.util.find_spec("_iou_ext")
    if module is None or module.origin is None:
        raise SystemExit("iou_ext is not installed")
    listing = subprocess.check_output(["cuobjdump", *options, module.origin])
    return subprocess.check_output(["c++filt"], input=listing).decode()


def main() -> int:
    pattern = r"Function (.+):\s+REG:\d+ STACK:(\d+) \S+ LOCAL:(\d+)"
    local_sizes = [
        (name, int(stack) + int(local))
        for name, stack, local in re.findall(pattern, dump_module("-res-usage"))
        if HOT_KERNEL.search(name)
    ]
    faults = [f"{size} bytes of local memory in {name}" for name, size in local_sizes if size]

    dense_count = 0
    for code in dump_module("-sass", "-arch", "sm_90").split("Function : ")[1:]:
        name = code.partition("\n")[0]
        if match := DENSE_KERNEL.search(name):
            dense_count += 1
            if len(re.findall(r"LDG\.E\.128", code)) < 4:  # two boxes, of this row and the next
                faults.append(f"narrow loads in {name}")
            if match[1] != "0" and code.count("STG.E.128") < 2:  # the fast and the slow path
                faults.append(f"narrow stores in {name}")
    if not local_sizes or not dense_count:
        faults.append("the module holds no float32 kernels for sm_90")
    print(*faults, f"{len(local_sizes)} float32 kernels read, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
