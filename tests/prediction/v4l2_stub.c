/* An LD_PRELOAD stub of a USB webcam at /dev/video77, so that FFmpeg's real V4L2 code runs.

   It offers YUYV and MJPEG, at 640x480 or 320x240. Environment variables:
     JPEG_FILE    The frame that it sends as MJPEG. Without it, MJPEG frames do not decode.
     DAMAGED      The index of the frame, after each open, that is flagged as an error.
     UNPLUGGED    The number of frames after which the device disappears.
     REPLUGGED    The number of failed opens after which it returns. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/videodev2.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { BUFFER_BYTES = 640 * 480 * 2, BUFFER_COUNT = 32, FRAME_INTERVAL_US = 10000 };

static int device = -1, is_queued[BUFFER_COUNT], sent_since_open, sent_count, failed_open_count;
static struct v4l2_pix_format format = {640, 480, V4L2_PIX_FMT_MJPEG, V4L2_FIELD_NONE};

static int get_setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 1 << 30; }

static int is_unplugged(void) {
    return sent_count >= get_setting("UNPLUGGED") && failed_open_count < get_setting("REPLUGGED");
}

static int fail(int code) {
    errno = code;
    return -1;
}

static int open_path(const char *function_name, const char *path, int flags, int mode) {
    int (*real_open)(const char *, int, ...) = dlsym(RTLD_NEXT, function_name);
    if (strcmp(path, "/dev/video77")) return real_open(path, flags, mode);
    if (is_unplugged()) {
        failed_open_count++;
        return fail(ENOENT);
    }
    sent_since_open = 0;
    device = memfd_create("camera", 0);
    return ftruncate(device, BUFFER_BYTES * BUFFER_COUNT) ? -1 : device;
}

#define DEFINE_OPEN(name)                                             \
    int name(const char *path, int flags, ...) {                      \
        va_list arguments;                                            \
        va_start(arguments, flags);                                   \
        return open_path(#name, path, flags, va_arg(arguments, int)); \
    }
DEFINE_OPEN(open)
DEFINE_OPEN(open64)

/* Fills a buffer and returns the size of its frame. */
static int fill_buffer(int index) {
    static char jpeg[BUFFER_BYTES];
    if (format.pixelformat != V4L2_PIX_FMT_MJPEG || !getenv("JPEG_FILE"))
        return format.width * format.height * 2;
    FILE *file = fopen(getenv("JPEG_FILE"), "rb");
    size_t size = fread(jpeg, 1, sizeof jpeg, file);
    fclose(file);
    return pwrite(device, jpeg, size, index * BUFFER_BYTES);
}

static int dequeue_buffer(struct v4l2_buffer *buffer) {
    if (is_unplugged()) return fail(ENODEV);
    usleep(FRAME_INTERVAL_US);
    for (int index = 0; index < BUFFER_COUNT; index++) {
        if (!is_queued[index]) continue;
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        is_queued[index] = 0;
        buffer->index = index;
        buffer->bytesused = fill_buffer(index);
        buffer->timestamp = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
        buffer->flags = sent_since_open++ == get_setting("DAMAGED") ? V4L2_BUF_FLAG_ERROR : 0;
        sent_count++;
        return 0;
    }
    return fail(EINVAL);
}

static void set_format(const struct v4l2_pix_format *requested) {
    int is_yuyv = requested->pixelformat == V4L2_PIX_FMT_YUYV;
    format.pixelformat = is_yuyv ? V4L2_PIX_FMT_YUYV : V4L2_PIX_FMT_MJPEG;
    format.width = requested->width <= 320 ? 320 : 640;
    format.height = format.width * 3 / 4;
    format.bytesperline = 2 * format.width;
    format.sizeimage = format.bytesperline * format.height;
}

int ioctl(int descriptor, unsigned long request, ...) {
    va_list arguments;
    va_start(arguments, request);
    void *data = va_arg(arguments, void *);
    int (*real_ioctl)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
    if (descriptor != device || _IOC_TYPE(request) != 'V')
        return real_ioctl(descriptor, request, data);
    struct v4l2_buffer *buffer = data;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        *(struct v4l2_capability *)data =
            (struct v4l2_capability){.capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING};
        return 0;
    case VIDIOC_G_INPUT: *(int *)data = 0; return 0;
    case VIDIOC_ENUMINPUT: case VIDIOC_STREAMON: case VIDIOC_STREAMOFF: return 0;
    case VIDIOC_S_FMT: set_format(&((struct v4l2_format *)data)->fmt.pix); /* falls through */
    case VIDIOC_G_FMT: ((struct v4l2_format *)data)->fmt.pix = format; return 0;
    case VIDIOC_G_PARM:
        ((struct v4l2_streamparm *)data)->parm.capture.timeperframe = (struct v4l2_fract){1, 30};
        return 0;
    case VIDIOC_REQBUFS: ((struct v4l2_requestbuffers *)data)->count = BUFFER_COUNT; return 0;
    case VIDIOC_QUERYBUF:
        buffer->length = BUFFER_BYTES;
        buffer->m.offset = buffer->index * BUFFER_BYTES;
        return 0;
    case VIDIOC_QBUF: is_queued[buffer->index] = 1; return 0;
    case VIDIOC_DQBUF: return dequeue_buffer(buffer);
    default: return fail(ENOTTY);
    }
}
