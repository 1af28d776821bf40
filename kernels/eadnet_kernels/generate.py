"""Writes native/generated: an archive of object files for each library and system.

Objects are cached under a hash of their inputs, so editing one generator module recompiles only
the kernels that it defines.
"""

import argparse
import hashlib
import io
import lzma
import multiprocessing
import tarfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType

from eadnet_kernels import manifest
from eadnet_kernels.compiler import Job, compile_kernel
from eadnet_kernels.libraries import Library, list_libraries
from eadnet_kernels.source_hash import PACKAGE_DIRECTORY, PROJECT_PATH, hash_files
from eadnet_kernels.targets import SYSTEMS, System, Variant

CACHE_DIRECTORY = PROJECT_PATH.with_name(".object_cache")
OUTPUT_DIRECTORY = PROJECT_PATH.parents[1] / "native" / "generated"


def main() -> None:
    names = [system.name for system in SYSTEMS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--system", choices=names, help="leave the other systems' archives stale")
    selected_name = parser.parse_args().system
    for system in SYSTEMS:
        if selected_name in (None, system.name):
            generate_system(system)
    (OUTPUT_DIRECTORY / "kernels.h").write_text(manifest.format_header())
    text = manifest.format_manifest(is_complete=selected_name is None)
    (OUTPUT_DIRECTORY / "manifest.json").write_text(text)


def generate_system(system: System) -> None:
    """Compile and archive every library of `system`."""
    for library, variants in list_libraries(system):
        jobs = plan_jobs(system, library, variants)
        missing_jobs = {path: job for path, job in jobs.items() if not path.exists()}
        print(f"{system.name} {library.name}: compiling {len(missing_jobs)} of {len(jobs)} kernels")
        run_jobs(missing_jobs)
        write_archive(OUTPUT_DIRECTORY / system.name / f"{library.name}.tar.xz", list(jobs))


def plan_jobs(system: System, library: Library, variants: list[Variant]) -> dict[Path, Job]:
    """Return the jobs of `library`, keyed by the path of each one's object in the cache."""
    jobs = {}
    for module in library.modules:
        source_hash = hash_files(list_dependencies(module, library))
        for variant in variants:
            key = hashlib.sha256(f"{source_hash} {system} {variant}".encode()).hexdigest()[:16]
            for job in library.list_jobs(system, module, variant):
                jobs[CACHE_DIRECTORY / key / f"{job.symbol}.o"] = job
    return jobs


def list_dependencies(module: ModuleType, library: Library) -> set[Path]:
    """Return the files that affect `module`'s kernels. No generator module imports another."""
    paths = set(Path(module.__file__).parent.glob("*.py"))
    paths -= {Path(other.__file__) for other in library.modules if other is not module}
    return paths | {PROJECT_PATH, PACKAGE_DIRECTORY / "abi.py", PACKAGE_DIRECTORY / "compiler.py"}


def run_jobs(jobs: dict[Path, Job]) -> None:
    """Compile each job in a new process.

    Halide numbers its variables with process-wide counters, and the numbers affect its output.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["eadnet_kernels.generate"])
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        list(pool.map(compile_atomically, jobs.values(), jobs))


def compile_atomically(job: Job, object_path: Path) -> None:
    """Compile `job`, so that an interruption leaves no partial file at `object_path`."""
    temporary_path = object_path.with_suffix(".partial")
    temporary_path.parent.mkdir(parents=True, exist_ok=True)
    compile_kernel(job, temporary_path)
    temporary_path.replace(object_path)


def write_archive(archive_path: Path, object_paths: list[Path]) -> None:
    """Write a tar.xz file without timestamps or owners.

    An archive with the same content is kept, because xz's output varies between its versions.
    """
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in sorted(object_paths, key=lambda path: path.name):
            member = tarfile.TarInfo(path.name)
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    content = buffer.getvalue()
    if not archive_path.exists() or lzma.decompress(archive_path.read_bytes()) != content:
        archive_path.parent.mkdir(parents=True, exist_ok=True)
        archive_path.write_bytes(lzma.compress(content))
