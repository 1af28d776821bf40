"""Times and tests the CUDA paths, from a source tree without compiled CPU kernels.

    python scripts/check_cuda.py [DATA] [--only inference|training] [--baseline OTHER_RELEASE/src]

A step that fails does not stop the others. It needs pytest, and Ultralytics for the YOLO rows.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run_python(*arguments: object) -> bool:
    command = [sys.executable, *map(str, arguments)]
    print("\n$ python", *command[1:], flush=True)
    search_path = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    return subprocess.run(command, env=environment).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="a data set to time training on")
    parser.add_argument("--only", choices=["inference", "training"])
    parser.add_argument("--baseline", help="the src directory of another release")
    parser.add_argument("--out", type=Path, default=Path(), help="the directory for JSON results")
    options = parser.parse_args()
    if not run_python("-c", "import torch; print(torch.cuda.get_device_name())"):
        return 1
    options.out.mkdir(parents=True, exist_ok=True)
    flags = [f"--{key}={value}" for key in ("data", "baseline") if (value := getattr(options, key))]
    parts = {
        "inference": ("gpu", [], "test_gpu_"),
        "training": ("gpu_training", flags, "test_training_"),
    }
    passed = {}
    for part in [options.only] if options.only else parts:
        benchmark, arguments, test_prefix = parts[part]
        script, report = ROOT / "benchmarks" / f"{benchmark}.py", options.out / f"{benchmark}.json"
        passed[f"{part} benchmark"] = run_python(script, *arguments, "--json", report)
        test_paths = sorted((ROOT / "tests" / "cuda").glob(f"{test_prefix}*.py"))
        passed[f"{part} tests"] = run_python("-m", "pytest", "-q", "--tb=short", *test_paths)
    for name, success in passed.items():
        print("ok    " if success else "FAILED", name)
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
