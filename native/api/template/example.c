/* Segments a binary PPM into a PGM of class ids, and prints each class's percentage. */

#include <stdio.h>
#include <stdlib.h>

#include "eadnet.h"

/* Returns the next number of a PPM header, which may follow comments, or 0. */
static int read_number(FILE *file) {
    int number = 0;
    for (char mark[2]; fscanf(file, " %1[#]", mark) == 1;)
        if (fscanf(file, "%*[^\n]") == EOF) break;
    return fscanf(file, "%8d", &number) == 1 ? number : 0;
}

static uint8_t *read_ppm(const char *path, int *width, int *height) {
    FILE *file = fopen(path, "rb");
    if (!file) return NULL;
    uint8_t *pixels = NULL;
    if (fgetc(file) == 'P' && fgetc(file) == '6' && (*width = read_number(file)) > 0 &&
        (*height = read_number(file)) > 0 && read_number(file) == 255 && fgetc(file) != EOF) {
        size_t bytes = (size_t)*width * *height * 3;
        if ((pixels = malloc(bytes)) && fread(pixels, 1, bytes, file) != bytes) {
            free(pixels);
            pixels = NULL;
        }
    }
    fclose(file);
    return pixels;
}

static int write_pgm(const char *path, const uint8_t *labels, int width, int height) {
    FILE *file = fopen(path, "wb");
    if (!file) return 0;
    fprintf(file, "P5\n%d %d\n255\n", width, height);
    size_t row_count = fwrite(labels, width, height, file);
    return fclose(file) == 0 && row_count == (size_t)height;
}

static void print_percentages(const uint8_t *labels, size_t count) {
    size_t pixels[256] = {0};
    for (size_t i = 0; i < count; i++) pixels[labels[i]]++;
    for (int id = 0; id < eadnet_class_count; id++)
        if (pixels[id]) printf("%5.1f%% %s\n", 100.0 * pixels[id] / count, eadnet_class_names[id]);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s in.ppm out.pgm\n", argv[0]);
        return 2;
    }
    int width, height;
    uint8_t *pixels = read_ppm(argv[1], &width, &height);
    if (!pixels) {
        fprintf(stderr, "%s: not a complete 8-bit binary PPM\n", argv[1]);
        return 1;
    }
    uint8_t *labels = malloc((size_t)width * height);

    eadnet_segmenter *segmenter = NULL;
    enum eadnet_status status = labels ? eadnet_create(&segmenter, 0) : EADNET_NO_MEMORY;
    if (status == EADNET_OK)
        status = eadnet_segment(segmenter, pixels, width, height, (ptrdiff_t)width * 3, EADNET_RGB,
                                labels, width);

    int written = status == EADNET_OK && write_pgm(argv[2], labels, width, height);
    if (written) print_percentages(labels, (size_t)width * height);
    else if (status == EADNET_OK) perror(argv[2]);
    else fprintf(stderr, "%s: %s\n", argv[1], eadnet_status_text(status));
    eadnet_destroy(segmenter);
    free(labels);
    free(pixels);
    return !written;
}
