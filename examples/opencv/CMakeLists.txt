cmake_minimum_required(VERSION 3.16)
project(segment_video CXX)

find_package(eadnet REQUIRED)  # Pass -Deadnet_DIR=THE_EXPORTED_DIRECTORY.
find_package(OpenCV REQUIRED COMPONENTS core imgproc videoio)

add_executable(segment_video segment_video.cpp)
target_compile_features(segment_video PRIVATE cxx_std_17)
target_link_libraries(segment_video PRIVATE eadnet::eadnet ${OpenCV_LIBS})
