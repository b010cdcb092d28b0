# nvcc is called directly. CMake's own CUDA support stops the whole configuration where nvcc is
# unusable, and the CPU build should go on.
set(wanted "${ZOGX_CUDA_ARCHITECTURES}")
if(NOT wanted)
  execute_process(COMMAND ${ZOGX_NVCC} --list-gpu-arch OUTPUT_VARIABLE known ERROR_QUIET)
  foreach(architecture 75 80 86 90 100 120) # each also serves the later minor versions
    if(known MATCHES "compute_${architecture}(\n|$)" OR NOT known)
      list(APPEND wanted ${architecture})
    endif()
  endforeach()
endif()

set(targets "")
foreach(architecture ${wanted})
  list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET wanted -1 newest)
list(APPEND targets -gencode=arch=compute_${newest},code=compute_${newest})
list(JOIN wanted " sm_" names)
set(ZOGX_BUILT_ARCHITECTURES "sm_${names} compute_${newest}")

file(GLOB headers ${CSRC}/core/*.h ${CSRC}/cuda/*.h)
file(GLOB sources CONFIGURE_DEPENDS ${CSRC}/cuda/*.cu)
set(objects "")
foreach(source ${sources})
  get_filename_component(name ${source} NAME)
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND ${ZOGX_NVCC} -std=c++17 -O3 -fmad=false ${targets} --threads 0 -Xfatbin -compress-all
            -Xcompiler -fPIC,-fvisibility=hidden,-ffp-contract=off -I${CSRC} -c ${source}
            -o ${name}.o
    DEPENDS ${source} ${headers}
    COMMENT "Building ${name} for ${ZOGX_BUILT_ARCHITECTURES}"
    VERBATIM)
  list(APPEND objects ${name}.o)
endforeach()
add_custom_command(
  OUTPUT libzogx_cuda.so
  COMMAND ${ZOGX_NVCC} -shared -cudart static --no-device-link -Xlinker --exclude-libs,ALL
          ${objects} -o libzogx_cuda.so
  DEPENDS ${objects}
  VERBATIM)
add_custom_target(zogx_cuda DEPENDS libzogx_cuda.so)
