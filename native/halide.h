/* The calling convention of Halide's kernels, as in HalideRuntime.h. */

#ifndef EADNET_HALIDE_H
#define EADNET_HALIDE_H

#include <stdint.h>

/* Each argument points to a scalar or to a halide_buffer_t. */
typedef int (*eadnet_kernel)(void **arguments);

typedef struct {
    int32_t min, extent, stride; /* in elements */
    uint32_t flags;
} halide_dimension_t;

/* The kernels have no assertions, so they read only `host` and some fields of `dim`. */
typedef struct {
    uint64_t device;
    const void *device_interface;
    const void *host;
    uint64_t flags;
    uint32_t type;
    int32_t dimensions;
    halide_dimension_t *dim;
    void *padding;
} halide_buffer_t;

#endif
