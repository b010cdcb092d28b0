add_executable(run_jobs run_jobs.cpp)
target_link_libraries(run_jobs PRIVATE zogx_cpu ${CMAKE_DL_LIBS})
add_executable(words words.cpp)
