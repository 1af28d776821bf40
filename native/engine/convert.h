#ifndef EADNET_CONVERT_H
#define EADNET_CONVERT_H

#include "abi.h"

/* Converts row y of the image in `args` to `channel_count` (3 or 4) bytes for each pixel. */
void eadnet_convert_row(const struct run_args *args, int32_t y, int channel_count, uint8_t *pixels);

#endif
