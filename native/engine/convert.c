/* Converts raw samples and camera formats to the network's 8-bit pixels.

   Each function is inlined with constant formats, so that the compiler vectorizes its loop. */

#include "convert.h"

#include <stdatomic.h>

#include "cpu.h"

#define INLINE static inline __attribute__((always_inline))

/* BT.601 with limited range, in the fixed point of OpenCV's cvtColor, so the pixels are equal. */
enum {
    YUV_SHIFT = 20,
    LUMA_GAIN = 1220542,
    RED_FROM_V = 1673527,
    GREEN_FROM_U = -409993,
    GREEN_FROM_V = -852492,
    BLUE_FROM_U = 2116026,
    CHUNK_PAIRS = 128, /* Pixel pairs that are converted at a time. */
};

/* As scale_to_pixels in src/eadnet/model/bands.py. */
INLINE uint8_t scale_sample(float sample, float offset, float gain) {
    float value = (sample - offset) * gain;
    value = value > 0 ? value : 0; /* This also replaces NaN. */
    value = value < 255 ? value : 255;
    /* Adding 2^23 rounds to the nearest integer, ties to even, and leaves it in the low bits. */
    union { float value; uint32_t bits; } sum = {value + 0x1p23f};
    return sum.bits;
}

INLINE float read_sample(const void *row, int64_t index, int encoding) {
    if (encoding == ENCODING_UINT8) return ((const uint8_t *)row)[index];
    if (encoding == ENCODING_UINT16) return ((const uint16_t *)row)[index];
    return ((const float *)row)[index];
}

/* A single sample is repeated, and samples beyond `channel_count` are not read. */
INLINE void convert_samples(const struct run_args *args, const uint8_t *restrict row, int encoding,
                            int samples_per_pixel, int channel_count, uint8_t *restrict pixels) {
    const struct run_args copy = *args; /* Stores to `pixels` cannot alias a local. */
    for (int64_t x = 0; x < copy.image_hw[1]; x++) {
#pragma clang loop unroll(full)
        for (int c = 0; c < channel_count; c++) {
            int64_t index = (copy.origin_yx[1] + x) * samples_per_pixel + c % samples_per_pixel;
            pixels[x * channel_count + c] =
                encoding == ENCODING_PIXELS
                    ? row[index]
                    : scale_sample(read_sample(row, index, encoding), copy.band_offsets[c],
                                   copy.band_gains[c]);
        }
    }
}

INLINE void convert_bands(const struct run_args *args, const uint8_t *row, int encoding,
                          int channel_count, uint8_t *pixels) {
    if (channel_count == 4) convert_samples(args, row, encoding, 4, 4, pixels);
    else if (args->samples_per_pixel == 4) convert_samples(args, row, encoding, 4, 3, pixels);
    else if (args->samples_per_pixel == 3) convert_samples(args, row, encoding, 3, 3, pixels);
    else convert_samples(args, row, encoding, 1, 3, pixels);
}

/* Returns one color channel of a pixel pair, with the first pixel in the low byte. */
INLINE uint16_t add_chroma(int32_t first_luma, int32_t second_luma, int32_t chroma) {
    int32_t first = (first_luma + chroma) >> YUV_SHIFT, second = (second_luma + chroma) >> YUV_SHIFT;
    first = first < 0 ? 0 : first > 255 ? 255 : first;
    second = second < 0 ? 0 : second > 255 ? 255 : second;
    return first | second << 8;
}

INLINE int32_t scale_luma(int32_t luma) {
    return (luma > 16 ? luma - 16 : 0) * LUMA_GAIN + (1 << (YUV_SHIFT - 1));
}

/* Converts pixel pairs, from `first_pair`, to red, green and blue planes. */
INLINE void convert_pairs(const uint8_t *row, const uint8_t *chroma_row, int encoding,
                          int64_t first_pair, int pair_count, uint16_t planes[3][CHUNK_PAIRS]) {
    for (int64_t i = 0; i < pair_count; i++) {
        uint16_t lumas, chromas;
        uint32_t yuyv;
        if (encoding == ENCODING_NV12) {
            __builtin_memcpy(&lumas, row + 2 * (first_pair + i), 2);
            __builtin_memcpy(&chromas, chroma_row + 2 * (first_pair + i), 2);
        } else {
            __builtin_memcpy(&yuyv, row + 4 * (first_pair + i), 4);
        }
        int32_t first = scale_luma((encoding == ENCODING_NV12 ? lumas : yuyv) & 255);
        int32_t second = scale_luma(encoding == ENCODING_NV12 ? lumas >> 8 : yuyv >> 16 & 255);
        int32_t u = (int32_t)(encoding == ENCODING_NV12 ? chromas & 255 : yuyv >> 8 & 255) - 128;
        int32_t v = (int32_t)(encoding == ENCODING_NV12 ? chromas >> 8 : yuyv >> 24) - 128;
        planes[0][i] = add_chroma(first, second, RED_FROM_V * v);
        planes[1][i] = add_chroma(first, second, GREEN_FROM_U * u + GREEN_FROM_V * v);
        planes[2][i] = add_chroma(first, second, BLUE_FROM_U * u);
    }
}

/* The image's first column may be the second pixel of a pair. */
INLINE void convert_yuv(const struct run_args *args, const uint8_t *row, const uint8_t *chroma_row,
                        int encoding, uint8_t *restrict pixels) {
    int64_t x = args->origin_yx[1], end = x + args->image_hw[1];
    while (x < end) {
        uint16_t planes[3][CHUNK_PAIRS];
        int64_t remaining_pairs = (end + 1) / 2 - x / 2;
        int pair_count = remaining_pairs < CHUNK_PAIRS ? remaining_pairs : CHUNK_PAIRS;
        convert_pairs(row, chroma_row, encoding, x / 2, pair_count, planes);

        int64_t skipped = x % 2, pixel_count = 2 * pair_count - skipped;
        if (pixel_count > end - x) pixel_count = end - x;
        for (int64_t i = 0; i < pixel_count; i++)
            for (int c = 0; c < 3; c++) pixels[3 * i + c] = ((const uint8_t *)planes[c])[skipped + i];
        pixels += 3 * pixel_count;
        x += pixel_count;
    }
}

INLINE const uint8_t *get_row(const struct run_args *args, int binding, int64_t y) {
    return (const uint8_t *)args->buffers[binding] + y * args->pitches[binding];
}

INLINE void convert_row(const struct run_args *args, int32_t y, int channel_count, uint8_t *pixels) {
    y += args->origin_yx[0];
    const uint8_t *row = get_row(args, BINDING_IMAGE, y);
    switch (args->encoding) {
    case ENCODING_PIXELS: convert_bands(args, row, ENCODING_PIXELS, channel_count, pixels); break;
    case ENCODING_UINT8: convert_bands(args, row, ENCODING_UINT8, channel_count, pixels); break;
    case ENCODING_UINT16: convert_bands(args, row, ENCODING_UINT16, channel_count, pixels); break;
    case ENCODING_FLOAT32: convert_bands(args, row, ENCODING_FLOAT32, channel_count, pixels); break;
    case ENCODING_YUYV: convert_yuv(args, row, row, ENCODING_YUYV, pixels); break;
    case ENCODING_NV12:
        convert_yuv(args, row, get_row(args, BINDING_CHROMA, y / 2), ENCODING_NV12, pixels);
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void convert_row_avx2(const struct run_args *args, int32_t y,
                                                             int channel_count, uint8_t *pixels) {
    convert_row(args, y, channel_count, pixels);
}

/* The answer is cached, because CPUID takes tens of microseconds in a virtual machine. */
static int has_avx2(void) {
    static atomic_int is_supported = -1;
    if (is_supported < 0) is_supported = eadnet_cpu_supports("avx2");
    return is_supported;
}
#endif

void eadnet_convert_row(const struct run_args *args, int32_t y, int channel_count, uint8_t *pixels) {
#ifdef __x86_64__
    if (has_avx2()) {
        convert_row_avx2(args, y, channel_count, pixels);
        return;
    }
#endif
    convert_row(args, y, channel_count, pixels);
}
