/* The constants and structs that Python and the runner share.

   src/eadnet/engine/structs.py parses this file. So declare one field on each line, and give an
   enumerator either no value or a decimal literal. */

#ifndef EADNET_ABI_H
#define EADNET_ABI_H

#include <stdint.h>

enum {
    ALIGNMENT = 64, /* Of a plan, its arrays, a workspace and its rows, in bytes. */
    MAX_RING = 4,   /* The most rows in a thread's ring buffer. */
    MAX_READS = 13, /* The most row accesses of one op. */
    MAX_BANDS = 4,
    CLASS_INDEX_PLACEHOLDER = 65535, /* An op's constant that stands for the run's class_index. */
};

/* A tensor's height or width. A value below EXTENT_IMAGE is a level: the padded working size,
   halved that many times. */
enum extent {
    EXTENT_IMAGE = 7,
    EXTENT_OUTPUT,
    EXTENT_UNPADDED, /* The working size without its padding. */
    EXTENT_FILTER,   /* One row, whose width is the image's plus the unpadded working width. */
};

/* The caller's buffers. */
enum binding {
    BINDING_IMAGE,
    BINDING_CHROMA, /* The second plane of an NV12 image. */
    BINDING_LOGITS,
    BINDING_LABELS,
    BINDING_CONFIDENCE,
    BINDING_PROBABILITY,
    BINDING_OVERLAY,
    BINDING_COUNT,
};

/* Which source row an op reads for output row y. */
enum row_mapping {
    MAPPING_PADDED,   /* y * stride + offset, or the padding row if that is outside the tensor. */
    MAPPING_CLAMPED,  /* y * stride + offset, or the nearest row. */
    MAPPING_SCALED,   /* The row above y's center in a bilinear resize, plus offset, clamped. */
    MAPPING_FILTERED, /* The rows under the resize filter. The kernel receives row 0's address. */
};

/* How the image's samples become the network's 8-bit pixels. */
enum encoding {
    ENCODING_DIRECT, /* The kernels read the caller's buffer, which already holds pixels. */
    ENCODING_PIXELS, /* The same values, with another number of samples in each pixel. */
    ENCODING_UINT8,  /* These three are scaled by band_offsets and band_gains. */
    ENCODING_UINT16,
    ENCODING_FLOAT32,
    ENCODING_NV12,
    ENCODING_YUYV,
};

/* Which taps of a 3x3 conv of stride 2 read padding. The values are bit flags. */
enum edge {
    EDGE_NONE,
    EDGE_TOP,
    EDGE_LEFT,
    EDGE_TOP_LEFT,
    EDGE_COUNT,
};

/* A plan is this header, then arrays of tensors, ops and row accesses, then the constant data.
   Offsets count bytes from the start of the plan, and 0 means none. */
struct plan_header {
    int32_t tensor_count;
    int32_t op_count;
    int32_t read_count;
    int32_t stage_count;
    int32_t slot_count;
};

struct tensor {
    int32_t height_extent;
    int32_t width_extent;
    int32_t plane_count;
    int32_t pixel_bytes; /* In one plane. */
    int32_t value_bytes;
    int32_t halo;           /* The padding pixels on each side of a row. */
    int32_t padding_offset; /* Of one padding pixel for each plane. */
    int32_t binding;        /* Or -1. */
    int32_t slot;           /* The shared memory that holds the whole tensor, or -1. */
    int32_t ring_rows;      /* If not 0, each thread computes rows on demand and keeps this many. */
    int32_t stage;
    int32_t op; /* Or -1 for an input. */
    /* Replaces `op` if the image does not have the working size or, for a tensor of EXTENT_OUTPUT,
       if eadnet_is_enlarged. */
    int32_t op_if_resized;
};

struct op {
    int32_t kernel;
    int32_t matrix_offset;
    int32_t table_offset;
    int32_t depthwise_table_offset;
    int32_t table_stride; /* If not 0, there is a table for each edge, this many bytes apart. */
    int32_t depthwise_table_stride;
    int32_t constants[4];
    int32_t first_read;
    int32_t read_count;
};

struct row_access {
    int32_t tensor;
    int32_t plane;
    int32_t mapping;
    int32_t stride;
    int32_t offset;
    int32_t column;
};

/* The arguments of one run. Without an image, the run starts from the logits. An output that is
   NULL is not computed, except the logits, which then stay in the workspace. */
struct run_args {
    void *buffers[BINDING_COUNT];
    int64_t pitches[BINDING_COUNT]; /* The bytes from one row to the next. */
    int32_t image_hw[2];
    int32_t working_hw[2]; /* With the padding. */
    int32_t output_hw[2];
    int32_t padding_hw[2]; /* The last rows and columns, which repeat the image's edge. */
    int32_t thread_count;
    int32_t strip_rows;  /* 0 keeps whole tensors. Otherwise, the working rows of each strip. */
    int32_t class_index; /* For BINDING_PROBABILITY. */
    int32_t bgr;         /* Whether to swap channels 0 and 2, after the conversion to pixels. */
    int32_t encoding;
    int32_t samples_per_pixel;
    int32_t origin_yx[2]; /* The image's first pixel in its buffer. Not for ENCODING_DIRECT. */
    float band_offsets[MAX_BANDS]; /* One for each of the network's input channels. */
    float band_gains[MAX_BANDS];
};

#endif
