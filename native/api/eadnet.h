/* Semantic segmentation with eadnet models. The manual's page is docs/c-library.md. */

#ifndef EADNET_H
#define EADNET_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__) && !defined(_WIN32)
#define EADNET_API __attribute__((visibility("default")))
#else
#define EADNET_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum eadnet_status {
    EADNET_OK,
    EADNET_BAD_ARGUMENT,
    EADNET_TOO_LARGE,
    EADNET_NO_MEMORY,
    EADNET_CANNOT_READ,        /* errno has the cause. */
    EADNET_BAD_MODEL,          /* It is damaged, or is not a model.eadnet file. */
    EADNET_INCOMPATIBLE_MODEL, /* It was exported for another version of the library. */
    EADNET_WRONG_FORMAT,       /* The model's bands cannot be made from this pixel format. */
};

/* A pixel format. All but the last have 8-bit samples. */
enum eadnet_order {
    EADNET_RGB,
    EADNET_BGR,
    EADNET_RGBA, /* Alpha is ignored. */
    EADNET_BGRA,
    EADNET_GRAY,
    EADNET_NV12,  /* BT.601 with limited range. The width and the height must be even. */
    EADNET_YUYV,  /* BT.601 with limited range. The width must be even. */
    EADNET_BANDS, /* Interleaved raw samples, with the model's own band count and type. */
};

/* A stride is the number of bytes from one row to the next, negative for a bottom-up image. */
struct eadnet_image {
    const void *pixels;
    int width, height;
    ptrdiff_t stride;
    enum eadnet_order format;
    const void *chroma;      /* NV12's UV plane, or NULL if it follows the last row of `pixels`. */
    ptrdiff_t chroma_stride; /* 0 means `stride`. */
};

struct eadnet_box {
    int x, y, width, height;
};

/* Each output has one value for each pixel of the image, or of the region of interest. An output
   that is NULL is not computed. Strides are in bytes, and 0 means rows without gaps. */
struct eadnet_outputs {
    uint8_t *labels; /* Class indices. */
    ptrdiff_t label_stride;
    float *confidence; /* The probability of each pixel's label. */
    ptrdiff_t confidence_stride;
    float *probability; /* The probability of the class `class_index`. */
    ptrdiff_t probability_stride;
    int class_index;
};

/* A model and its working memory. Give each calling thread its own, and 128 kB of stack. */
typedef struct eadnet_segmenter eadnet_segmenter;

/* Opens a model.eadnet file. `threads` is the thread count for each frame, and 0 means every CPU
   that the process may use. On failure, `*segmenter` is NULL. */
EADNET_API enum eadnet_status eadnet_open(eadnet_segmenter **segmenter, const char *path,
                                          int threads);

/* As eadnet_open, from a file's contents, which it copies. */
EADNET_API enum eadnet_status eadnet_open_memory(eadnet_segmenter **segmenter, const void *data,
                                                 size_t size, int threads);

/* Frees a segmenter. It accepts NULL. */
EADNET_API void eadnet_destroy(eadnet_segmenter *segmenter);

/* Segments an image of any size. With `roi`, it segments only that box, at the whole image's
   scale. It allocates only when a frame needs more memory than every earlier one. */
EADNET_API enum eadnet_status eadnet_segment_image(eadnet_segmenter *segmenter,
                                                   const struct eadnet_image *image,
                                                   const struct eadnet_box *roi,
                                                   const struct eadnet_outputs *outputs);

/* As eadnet_segment_image, for the labels of a whole image. */
EADNET_API enum eadnet_status eadnet_segment(eadnet_segmenter *segmenter, const uint8_t *pixels,
                                             int width, int height, ptrdiff_t stride,
                                             enum eadnet_order format, uint8_t *labels,
                                             ptrdiff_t label_stride);

EADNET_API int eadnet_get_class_count(const eadnet_segmenter *segmenter);

/* These return UTF-8 and three bytes of RGB, valid until eadnet_destroy, or NULL for a bad index. */
EADNET_API const char *eadnet_get_class_name(const eadnet_segmenter *segmenter, int class_index);
EADNET_API const uint8_t *eadnet_get_class_color(const eadnet_segmenter *segmenter, int class_index);

/* The layout of EADNET_BANDS: 1, 3 or 4 samples of 1 (uint8_t), 2 (uint16_t) or 4 (float) bytes. */
EADNET_API int eadnet_get_band_count(const eadnet_segmenter *segmenter);
EADNET_API int eadnet_get_sample_bytes(const eadnet_segmenter *segmenter);

/* Returns the terms of the model's weights, or "". */
EADNET_API const char *eadnet_get_license(const eadnet_segmenter *segmenter);

EADNET_API const char *eadnet_status_text(enum eadnet_status status);

/* An export's weights.c defines the following, for a program that has one model compiled in. */
enum eadnet_status eadnet_create(eadnet_segmenter **segmenter, int threads);
extern const int eadnet_class_count;
extern const char *const eadnet_class_names[];
extern const uint8_t eadnet_class_colours[][3];

#ifdef __cplusplus
}
#endif

#endif
