# For find_package(eadnet). It defines eadnet::eadnet, the shared library, and eadnet::static.

if(TARGET eadnet::eadnet)
  return()
endif()
include(CMakeFindDependencyMacro)
find_dependency(Threads)

add_library(eadnet::eadnet SHARED IMPORTED)
set_target_properties(eadnet::eadnet PROPERTIES
  IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libeadnet${CMAKE_SHARED_LIBRARY_SUFFIX}"
  INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")

add_library(eadnet::static STATIC IMPORTED)
set_target_properties(eadnet::static PROPERTIES
  IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libeadnet.a"
  INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
  INTERFACE_LINK_LIBRARIES Threads::Threads)
