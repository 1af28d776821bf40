/* Opens each model file that is named, and prints its status. It reads all that an opened model
   exposes, and segments a frame in every format with the first, so that valgrind checks both. */

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "eadnet.h"

enum { WIDTH = 262, HEIGHT = 70, STACK_BYTES = 128 * 1024 };

static void *segment_every_format(void *segmenter) {
    const int pixel_bytes[] = {3, 3, 4, 4, 1, 1, 2, 3};
    for (int format = EADNET_RGB; format <= EADNET_BANDS; format++) {
        size_t stride = WIDTH * pixel_bytes[format];
        size_t size = stride * (format == EADNET_NV12 ? HEIGHT * 3 / 2 : HEIGHT);
        struct eadnet_box roi = {WIDTH - 31, HEIGHT - 9, 31, 9};
        struct eadnet_image image = {memset(malloc(size), 99, size), WIDTH, HEIGHT, stride, format};
        size_t count = roi.width * roi.height;
        struct eadnet_outputs outputs = {
            .labels = malloc(count), .confidence = malloc(4 * count), .probability = malloc(4 * count)};
        assert(eadnet_segment_image(segmenter, &image, &roi, &outputs) == EADNET_OK);
        assert(eadnet_get_class_name(segmenter, outputs.labels[count - 1]));
        assert(outputs.probability[count - 1] <= outputs.confidence[count - 1] + 1e-4);
        free((void *)image.pixels);
        free(outputs.labels);
        free(outputs.confidence);
        free(outputs.probability);
    }
    return NULL;
}

static void segment_on_small_stack(eadnet_segmenter *segmenter) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    assert(!pthread_create(&thread, &attributes, segment_every_format, segmenter));
    pthread_join(thread, NULL);
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        eadnet_segmenter *segmenter;
        enum eadnet_status status = eadnet_open(&segmenter, argv[i], 1);
        assert((status == EADNET_OK) == (segmenter != NULL));
        size_t total = segmenter ? strlen(eadnet_get_license(segmenter)) : 0;
        for (int index = 0; segmenter && index < eadnet_get_class_count(segmenter); index++)
            total += strlen(eadnet_get_class_name(segmenter, index)) +
                     eadnet_get_class_color(segmenter, index)[2];
        if (i == 1) segment_on_small_stack(segmenter);
        printf("%d %zu\n", status, total);
        eadnet_destroy(segmenter);
    }
}
