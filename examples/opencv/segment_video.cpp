// Writes a video's overlay, and prints each frame's largest class and mean confidence.

#include <algorithm>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

#include <eadnet.h>
#include <opencv2/core.hpp>
#include <opencv2/imgproc.hpp>
#include <opencv2/videoio.hpp>

using Segmenter = std::unique_ptr<eadnet_segmenter, decltype(&eadnet_destroy)>;

static void check_status(eadnet_status status) {
    if (status != EADNET_OK) throw std::runtime_error(eadnet_status_text(status));
}

static Segmenter open_segmenter(const char *path) {
    eadnet_segmenter *segmenter;
    check_status(eadnet_open(&segmenter, path, 0));
    return Segmenter(segmenter, eadnet_destroy);
}

// Returns the BGR color of each label, as the table that cv::applyColorMap takes.
static cv::Mat make_palette(const eadnet_segmenter *segmenter) {
    cv::Mat palette = cv::Mat::zeros(256, 1, CV_8UC3);
    for (int index = 0; index < eadnet_get_class_count(segmenter); index++) {
        const uint8_t *rgb = eadnet_get_class_color(segmenter, index);
        palette.at<cv::Vec3b>(index) = {rgb[2], rgb[1], rgb[0]};
    }
    return palette;
}

static void segment_frame(eadnet_segmenter *segmenter, const cv::Mat &frame, cv::Mat &labels,
                          cv::Mat &confidence) {
    labels.create(frame.size(), CV_8UC1);
    confidence.create(frame.size(), CV_32FC1);
    eadnet_image image{};
    image.pixels = frame.data;
    image.width = frame.cols;
    image.height = frame.rows;
    image.stride = frame.step;
    image.format = EADNET_BGR;
    eadnet_outputs outputs{};
    outputs.labels = labels.data;
    outputs.confidence = confidence.ptr<float>();
    check_status(eadnet_segment_image(segmenter, &image, nullptr, &outputs));
}

static int find_largest_class(const cv::Mat &labels) {
    std::vector<int> counts(256);
    for (uint8_t label : cv::Mat_<uint8_t>(labels)) counts[label]++;
    return std::max_element(counts.begin(), counts.end()) - counts.begin();
}

static void segment_video(const char *model_path, const char *input_path, const char *output_path) {
    Segmenter segmenter = open_segmenter(model_path);
    cv::VideoCapture input(input_path);
    cv::Mat frame, labels, confidence, overlay, palette = make_palette(segmenter.get());
    if (!input.read(frame)) throw std::runtime_error("the input video cannot be read");
    int codec = cv::VideoWriter::fourcc('M', 'J', 'P', 'G');
    cv::VideoWriter output(output_path, codec, input.get(cv::CAP_PROP_FPS), frame.size());
    if (!output.isOpened()) throw std::runtime_error("the output video cannot be written");
    do {
        segment_frame(segmenter.get(), frame, labels, confidence);
        cv::applyColorMap(labels, overlay, palette);
        cv::addWeighted(frame, 0.5, overlay, 0.5, 0, overlay);
        output.write(overlay);
        std::cout << eadnet_get_class_name(segmenter.get(), find_largest_class(labels)) << '\t'
                  << cv::mean(confidence)[0] << '\n';
    } while (input.read(frame));
}

int main(int argc, char **argv) {
    if (argc != 4) {
        std::cerr << "usage: " << argv[0] << " model.eadnet input.mp4 overlay.avi\n";
        return 2;
    }
    try {
        segment_video(argv[1], argv[2], argv[3]);
    } catch (const std::exception &error) {
        std::cerr << "error: " << error.what() << '\n';
        return 1;
    }
}
