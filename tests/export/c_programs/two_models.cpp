// Opens two models at once, and writes each one's labels for the RGB frame on standard input.

#include <cstdio>
#include <cstdlib>
#include <vector>

#include <eadnet.h>

int main(int, char **argv) {
    int width = std::atoi(argv[1]), height = std::atoi(argv[2]);
    std::vector<uint8_t> pixels(3 * width * height), labels(width * height);
    if (std::fread(pixels.data(), pixels.size(), 1, stdin) != 1) return 1;
    eadnet_segmenter *segmenters[2];
    if (eadnet_open(&segmenters[0], argv[3], 0) || eadnet_open(&segmenters[1], argv[4], 2)) return 1;
    for (eadnet_segmenter *segmenter : segmenters) {
        if (eadnet_segment(segmenter, pixels.data(), width, height, 3 * width, EADNET_RGB,
                           labels.data(), width))
            return 1;
        std::fwrite(labels.data(), labels.size(), 1, stdout);
        eadnet_destroy(segmenter);
    }
}
