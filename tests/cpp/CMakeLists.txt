# Unit tests of the headers that need neither torch nor a GPU: make test-cpp
cmake_minimum_required(VERSION 4.4)
project(triops_tests LANGUAGES CXX)

find_package(GTest REQUIRED)

add_executable(triops_tests fused_plan_test.cpp heuristics_test.cpp int_math_test.cpp simd_test.cpp)
set_target_properties(triops_tests PROPERTIES CXX_SCAN_FOR_MODULES OFF COMPILE_WARNING_AS_ERROR ON)
target_compile_features(triops_tests PRIVATE cxx_std_23)
target_compile_options(
  triops_tests PRIVATE -O1 -fopenmp-simd -Wall -Wextra -Wno-missing-field-initializers
                       -fsanitize=undefined -fno-sanitize-recover=all)
target_link_options(triops_tests PRIVATE -fsanitize=undefined)
target_include_directories(triops_tests PRIVATE ../../csrc)
target_link_libraries(triops_tests PRIVATE GTest::gtest_main)
