"""The machine code of instruction sets that this CPU may lack: disassembled, and emulated."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from programs import needs
from random_models import calibrate_model, make_noise_image, make_random_model

import eadnet
from eadnet.engine.lowering import lower_model
from eadnet.engine.plan import make_plan
from eadnet.native import toolchain
from eadnet.native.manifest import ENGINE, NATIVE_DIRECTORY
from eadnet.native.system import System

X86_64 = System("linux", "x86_64")
BARE_METAL_DIRECTORY = Path(__file__).with_name("bare_metal")
VARIANTS = {variant.name: variant for variant in ENGINE.variants}

pytestmark = pytest.mark.skipif(System.host() != X86_64, reason="needs x86-64 Linux")


def disassemble(variant_name, directory):
    """Return the listing of each kernel of a variant, with its relocations, by kernel name."""
    variant = VARIANTS[variant_name]
    system = System("linux", variant.isa.machine)
    paths = toolchain.extract_objects(ENGINE.name, system, [variant], directory)
    command = [f"{system.machine}-linux-gnu-objdump", "--disassemble", "--reloc"]
    return {
        path.stem.removeprefix(f"{variant_name}_"): subprocess.check_output(
            [*command, path.name], cwd=directory, text=True
        )
        for path in paths
    }


@needs("x86_64-linux-gnu-objdump")
@needs("aarch64-linux-gnu-objdump")
@pytest.mark.parametrize(
    ("variant_name", "instruction"),
    [
        ("avx512_vnni_int8", "vpdpbusd"),
        ("avx512_bf16_bfloat16", "vdpbf16ps"),
        ("avxvnni_int8", "{vex} vpdpbusd"),
        ("avx2_int8", "vpmaddubsw"),
        ("sse41_int8", "pmaddubsw"),
        ("neon_dot_int8", "sdot"),
        ("neon_int8", "smlal"),
    ],
)
def test_products_use_the_fast_instruction_and_never_gather(tmp_path, variant_name, instruction):
    listings = disassemble(variant_name, tmp_path)
    slow_pattern = r"pinsr[bw]|gather|ld1\s+\{v\d+\.[bh]\}\[|halide_malloc"
    for kernel in ("concat_conv_3_16", "reduce_64", "mix_64", "mix_128", "pointwise_32"):
        assert instruction in listings[kernel], kernel
        assert not re.search(slow_pattern, listings[kernel]), kernel


@needs("x86_64-linux-gnu-objdump")
def test_avx512_kernels_use_no_amd_only_instruction(tmp_path):
    vnni = "".join(disassemble("avx512_vnni_int8", tmp_path).values())
    bfloat16 = "".join(disassemble("avx512_bf16_bfloat16", tmp_path).values())
    assert "vpdpbusd" in vnni
    assert not re.search(r"\t(extrq|insertq|movnts[sd])\b", vnni + bfloat16)
    assert not re.search(r"\tv\w*bf16", vnni)  # Ice Lake has VNNI without bfloat16.


@needs("x86_64-linux-gnu-objdump")
def test_avx_vnni_kernels_use_no_avx512_instruction(tmp_path):
    listing = "".join(disassemble("avxvnni_int8", tmp_path).values())
    assert not re.search(r":\t62 (\w\w )+ *\tv", listing)  # 0x62 starts an EVEX encoding.


@needs("qemu-x86_64")
@pytest.mark.parametrize(
    ("cpu", "int8_isa", "float_isa"), [("Haswell", "avx2", "avx2"), ("Nehalem", "sse41", "sse2")]
)
def test_the_installed_library_runs_on_older_cpus(tmp_path, cpu, int8_isa, float_isa):
    image = make_noise_image((50, 70))
    np.save(tmp_path / "image.npy", image)
    program = f"""
import eadnet, numpy
segmenters = [eadnet.load(size=40, precision=name) for name in ("int8", "float32", "bfloat16")]
assert segmenters[0].backend == "engine ({int8_isa})"
assert {{each.backend for each in segmenters[1:]}} == {{"engine ({float_isa})"}}
numpy.save("labels.npy", [each(numpy.load("image.npy")).labels for each in segmenters])
"""
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", program]
    # Omit the host's other variables, which may force NumPy's BLAS to use AVX2.
    environment = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
    subprocess.run(command, check=True, cwd=tmp_path, env=environment)
    int8_labels, *float_labels = np.load(tmp_path / "labels.npy")
    np.testing.assert_equal(int8_labels, eadnet.load(size=40, precision="int8")(image).labels)
    expected = eadnet.load(size=40, precision="float32")(image).labels
    assert (np.array(float_labels) == expected).mean() > 0.98


@needs("bochs")
@pytest.mark.parametrize(
    ("cpu", "variant_name", "network", "working_hw"),
    [
        ("tigerlake", "avx512_vnni_int8", "paper", (40, 200)),
        ("tigerlake", "avx512_vnni_int8", "pyramid", (32, 144)),
        ("arrow_lake", "avxvnni_int8", "paper", (40, 200)),
        ("arrow_lake", "avxvnni_int8", "pyramid", (32, 144)),
        ("corei7_skylake_x", "avx512_float32", "paper", (32, 152)),
        ("corei7_skylake_x", "avx512_float32", "pyramid", (48, 208)),
    ],
)
def test_emulated_results_equal_avx2_results(
    run_engine, tmp_path, cpu, variant_name, network, working_hw
):
    image = make_noise_image((48, 208) if network == "pyramid" else (40, 200))
    variant = VARIANTS[variant_name]
    model = calibrate_model(make_random_model(network, 11), image)
    labels, confidence = run_in_bochs(tmp_path, cpu, variant, model, image, working_hw)
    _, *expected = run_engine(model, VARIANTS[f"avx2_{variant.precision}"], image, working_hw)
    agreement = (np.frombuffer(labels, np.uint8) == expected[0].ravel()).mean()
    assert agreement >= (1 if variant.quantized else 0.999)
    np.testing.assert_allclose(np.frombuffer(confidence, "f"), expected[1].ravel(), atol=1e-3)


@needs("bochs")
@pytest.mark.parametrize(
    ("cpu", "variant_name"),
    [
        ("corei7_skylake_x", "avx512_vnni_int8"),
        ("tigerlake", "avx512_bf16_bfloat16"),
        ("tigerlake", "avxvnni_int8"),
    ],
)
def test_extensions_that_a_cpu_lacks_are_not_selected(tmp_path, cpu, variant_name):
    image = make_noise_image((8, 8))
    model = calibrate_model(make_random_model(), image)
    assert run_in_bochs(tmp_path, cpu, VARIANTS[variant_name], model, image, (8, 8)) == []


def run_in_bochs(directory, cpu, variant, model, image, working_hw):
    """Boot the engine in Bochs, which unlike QEMU has AVX-512. Return the bytes that it prints."""
    if cpu not in list_bochs_cpus():
        pytest.skip(f"This version of Bochs has no {cpu} model.")
    write_job_header(directory, variant, model, image, working_hw)
    sources = [BARE_METAL_DIRECTORY / "main.c", toolchain.CPU_SOURCE]
    sources += (NATIVE_DIRECTORY / "engine").glob("*.c")
    objects = toolchain.extract_objects(ENGINE.name, X86_64, [variant], directory)
    boot_sector = link_flat_binary(directory / "boot", 0x7C00, [BARE_METAL_DIRECTORY / "boot.S"])
    program = link_flat_binary(directory / "engine", 0x100000, sources, objects)
    (directory / "disk").write_bytes((boot_sector[:512] + program).ljust(10 * 16 * 63 * 512, b"\0"))
    (directory / "bochsrc").write_text(f"""
        cpu: model={cpu}, reset_on_triple_fault=0
        megs: 64
        ata0-master: type=disk, path=disk, cylinders=10, heads=16, spt=63
        boot: disk
        port_e9_hack: enabled=1
        display_library: term
        speaker: enabled=0
        sound: driver=dummy
        log: log
        panic: action=fatal
    """)
    output = subprocess.run(
        ["bochs", "-q", "-f", "bochsrc"],
        cwd=directory,
        env={"PATH": os.environ["PATH"], "TERM": "vt100"},
        input=b"continue\n",
        capture_output=True,
        timeout=300,
    ).stdout
    assert b"finished" in output, (directory / "log").read_text()[-2000:]
    return [bytes.fromhex(text.decode()) for text in re.findall(rb"<<(\w+)>>", output)]


def list_bochs_cpus():
    return subprocess.run(["bochs", "--help", "cpu"], capture_output=True, text=True).stderr.split()


def write_job_header(directory, variant, model, image, working_hw):
    """Write the job.h that bare_metal/main.c includes."""
    # A flat binary has no global offset table, which an exported symbol would need.
    kernel_table = toolchain.format_kernel_table(ENGINE, variant).replace("EADNET_EXPORT", "static")
    sizes = "HEIGHT = {}, WIDTH = {}, WORKING_HEIGHT = {}, WORKING_WIDTH = {}"
    (directory / "plan").write_bytes(make_plan(variant, lower_model(model, variant)).data)
    (directory / "image").write_bytes(image)
    (directory / "job.h").write_text(f"""
        {kernel_table}
        #define KERNELS eadnet_{variant.name}
        #define ISA "{variant.isa.name}"
        enum {{ {sizes.format(*image.shape[:2], *working_hw)} }};
        static _Alignas(64) const unsigned char PLAN[] = {{
        #embed "plan"
        }}, IMAGE[] = {{
        #embed "image"
        }};
    """)


def link_flat_binary(output_path, address, sources, objects=()):
    """Return a memory image that starts at `address`."""
    objects, directory = list(objects), output_path.parent
    for source in sources:
        objects.append(directory / f"{source.stem}.o")
        flags = ["-c", "-w", "-fno-stack-protector", f"-I{directory}"]
        toolchain.compile_c(X86_64, *flags, source, "-o", objects[-1])
    sections = "*(.start) *(.text*) *(.rodata*) *(.data*) *(.got*) *(.bss*)"
    script_path = directory / "script"
    script_path.write_text(
        f"SECTIONS {{ . = {address}; .all : {{ {sections} }} /DISCARD/ : {{ *(*) }} }}"
    )
    command = ["ld", "-T", script_path, "--oformat=binary", *objects, "-o", output_path]
    subprocess.run(command, check=True)
    return output_path.read_bytes()
