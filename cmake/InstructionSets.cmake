# The instruction sets that each *.isa.cpp file is compiled for, from the lowest up.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(all_isas neon)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(all_isas baseline avx2 avx512)
else()
  message(FATAL_ERROR "tolva supports x86-64 and aarch64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()
set(TOLVA_ISAS "${all_isas}" CACHE STRING "Instruction sets to build, from the lowest up")

set(isa_flags_avx2 -mavx2 -mfma -mf16c)
set(isa_flags_avx512 ${isa_flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
