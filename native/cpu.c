/* Which instruction sets this CPU and its operating system can run. The manifest has the names. */

#include "cpu.h"

#include <string.h>

#ifdef _WIN32
int _fltused; /* Halide's objects expect this of Microsoft's C library */
#endif

#if defined(__x86_64__)
#include <cpuid.h>

static int has_bits(unsigned bits, unsigned mask) { return (bits & mask) == mask; }

int eadnet_cpu_supports(const char *name) {
    unsigned a, b, c, d, leaf1_ecx = 0, leaf7_ebx = 0, leaf7_ecx = 0, leaf7_1_eax = 0, xcr0 = 0;
    __get_cpuid(1, &a, &b, &leaf1_ecx, &d);
    __get_cpuid_count(7, 0, &a, &leaf7_ebx, &leaf7_ecx, &d);
    __get_cpuid_count(7, 1, &leaf7_1_eax, &b, &c, &d);
    if (has_bits(leaf1_ecx, bit_OSXSAVE)) __asm__("xgetbv" : "=a"(xcr0), "=d"(d) : "c"(0));

    int avx2 = has_bits(xcr0, 0x06) &&
               has_bits(leaf1_ecx, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) &&
               has_bits(leaf7_ebx, bit_AVX2 | bit_BMI | bit_BMI2);
    int avx512 = avx2 && has_bits(xcr0, 0xe0) &&
                 has_bits(leaf7_ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW |
                                         bit_AVX512VL);
    int vnni = avx512 && has_bits(leaf7_ebx, bit_AVX512IFMA) &&
               has_bits(leaf7_ecx, bit_AVX512VNNI | bit_AVX512VBMI | bit_AVX512VBMI2 |
                                       bit_AVX512BITALG | bit_AVX512VPOPCNTDQ | bit_GFNI);

    if (!strcmp(name, "sse41")) return has_bits(leaf1_ecx, bit_SSSE3 | bit_SSE4_1);
    if (!strcmp(name, "avx2")) return avx2;
    if (!strcmp(name, "avxvnni")) return avx2 && has_bits(leaf7_1_eax, bit_AVXVNNI);
    if (!strcmp(name, "avx512")) return avx512;
    if (!strcmp(name, "avx512_vnni")) return vnni;
    if (!strcmp(name, "avx512_bf16")) return vnni && has_bits(leaf7_1_eax, bit_AVX512BF16);
    return !strcmp(name, "sse2");
}

#elif defined(__APPLE__)

int eadnet_cpu_supports(const char *name) {
    return !strcmp(name, "neon") || !strcmp(name, "neon_dot"); /* every Arm Mac has both */
}

#else
#include <sys/auxv.h>

int eadnet_cpu_supports(const char *name) {
    if (!strcmp(name, "neon_dot")) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
    return !strcmp(name, "neon");
}

#endif
