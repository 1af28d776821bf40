"""Estimates the throughput of the Arm kernels' matrix-product loops with llvm-mca.

It models only each kernel's innermost product loop, with every load hitting the L1 cache, so its
figures are upper bounds and not measurements. It needs Debian's llvm-19, and no Python package.
"""

import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

ARCHIVE_PATH = Path(__file__).parents[1] / "native/generated/linux-aarch64/engine.tar.xz"
KERNELS = ("concat_conv_16_64", "concat_conv_64_128", "reduce_128", "mix_64", "mix_128")
CASES = (
    ("cortex-a53", "neon_int8"),
    ("cortex-a72", "neon_int8"),
    ("cortex-a76", "neon_dot_int8"),
)
MULTIPLY_ADD_COUNTS = {"smlal": 4, "smlal2": 4, "sdot": 16}
ITERATION_COUNT = 100


def main() -> None:
    print("Multiply-adds per cycle\n")
    print("| Kernel |", " | ".join(cpu for cpu, _ in CASES), "|")
    print("|---|" + "--:|" * len(CASES))
    for kernel in KERNELS:
        rates = [estimate_rate(cpu, f"{variant}_{kernel}.o") for cpu, variant in CASES]
        print(f"| `{kernel}` |", " | ".join(f"{rate:.1f}" for rate in rates), "|")


def estimate_rate(cpu: str, object_name: str) -> float:
    """Return the multiply-adds per cycle of the object's largest innermost product loop."""
    loop = max(find_innermost_loops(disassemble(object_name)), key=count_multiply_adds)
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={ITERATION_COUNT}"]
    report = subprocess.check_output(command, input="\n".join(loop), text=True)
    cycle_count = int(re.search(r"Total Cycles: +(\d+)", report)[1])
    return count_multiply_adds(loop) * ITERATION_COUNT / cycle_count


def disassemble(object_name: str) -> dict[int, str]:
    """Return the instructions of a kernel's main function, by address."""
    with tarfile.open(ARCHIVE_PATH) as archive, tempfile.TemporaryDirectory() as directory:
        archive.extract(object_name, directory, filter="data")
        command = ["llvm-objdump-19", "--no-show-raw-insn", "--mattr=+dotprod", object_name]
        command.append(f"--disassemble-symbols={Path(object_name).stem}")
        listing = subprocess.check_output(command, cwd=directory, text=True)
    lines = re.findall(r"^ *([0-9a-f]+): +\t(.*)", listing, re.MULTILINE)
    return {int(address, 16): instruction for address, instruction in lines}


def find_innermost_loops(instructions: dict[int, str]) -> list[list[str]]:
    """Return the body of each backward branch that contains no other, without the branch."""
    loops = []
    previous_end = -1
    for end, instruction in instructions.items():
        branch = re.match(r"(?:b\.\w+|cbn?z)\t.*0x([0-9a-f]+) <", instruction)
        if branch and (start := int(branch[1], 16)) <= end:
            if start > previous_end:
                loops.append([instructions[address] for address in range(start, end, 4)])
            previous_end = end
    return loops


def count_multiply_adds(loop: list[str]) -> int:
    return sum(MULTIPLY_ADD_COUNTS.get(instruction.split()[0], 0) for instruction in loop)


if __name__ == "__main__":
    main()
