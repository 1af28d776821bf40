/* The format of model.eadnet, which src/eadnet/export/c_model.py writes by parsing this header.

   A file is a model_header, its model_variants, and then data. Integers are little-endian, and
   offsets count bytes from the start of the file. */

#ifndef EADNET_MODEL_FILE_H
#define EADNET_MODEL_FILE_H

#include <stdint.h>

enum {
    MODEL_MAGIC = 1313096005, /* "EADN" */
    MAX_CLASSES = 255,
    MAX_MODEL_BYTES = 1073741824,
};

/* The first four fields are the same in every version. */
struct model_header {
    uint32_t magic;
    uint32_t checksum;     /* The CRC-32 of every later byte. */
    uint32_t file_size;
    uint32_t abi_checksum; /* Identifies the kernels and the layout of plans and of this file. */
    int32_t short_side;    /* The working size, or 0 for "native". */
    int32_t tile_side;     /* If not 0, images are resized by short_side / tile_side. */
    int32_t stride;        /* The network's input is padded to a multiple of this. */
    int32_t band_count;
    int32_t encoding; /* ENCODING_PIXELS if the samples need no scaling, or else their type's. */
    float band_offsets[4];
    float band_gains[4];
    int32_t class_count;
    uint32_t colors_offset;  /* Three bytes for each class. */
    uint32_t strings_offset; /* The license and then each class's name, NUL-terminated. */
    int32_t variant_count;
};

/* A plan for one variant of the kernels. The fastest variants come first. */
struct model_variant {
    char name[32];
    uint32_t plan_offset;
    uint32_t plan_size;
};

#endif
