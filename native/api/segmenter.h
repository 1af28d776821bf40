/* What the files of the C library share. */

#ifndef EADNET_SEGMENTER_H
#define EADNET_SEGMENTER_H

#include <stdlib.h>

#include "eadnet.h"
#include "model_file.h"
#include "runner.h"
#include "settings.h" /* The export writes it, from Python's constants. */

/* Memory that starts on a multiple of ALIGNMENT. */
struct aligned_buffer {
    void *allocation;
    uint8_t *data;
    size_t size;
};

struct eadnet_segmenter {
    struct aligned_buffer model_file, workspace, window_outputs;
    const struct model_header *header;
    const char *license;
    const char *class_names[MAX_CLASSES];
    const void *plan;
    const eadnet_kernel *kernels;
    int thread_count;
};

/* One variant of the kernels. The export writes the table, which ends with a NULL name. */
struct kernel_variant {
    const char *name, *isa;
    const eadnet_kernel *kernels;
};
extern const struct kernel_variant eadnet_kernel_variants[];

/* Returns the CPUs in the affinity mask, limited by a container's quota. */
int eadnet_get_cpu_count(void);

/* Grows `buffer` to at least `size` bytes, discarding its contents. Returns whether it could. */
static inline int reserve_buffer(struct aligned_buffer *buffer, size_t size) {
    if (size <= buffer->size) return 1;
    free(buffer->allocation);
    buffer->allocation = malloc(size + ALIGNMENT);
    buffer->data = (uint8_t *)(((uintptr_t)buffer->allocation + ALIGNMENT - 1) & -ALIGNMENT);
    buffer->size = buffer->allocation ? size : 0;
    return buffer->allocation != NULL;
}

#endif
