# Copies SOURCE to OUTPUT with the one occurrence of RIGHT replaced by WRONG.
file(READ "${SOURCE}" text)
string(FIND "${text}" "${RIGHT}" first)
string(FIND "${text}" "${RIGHT}" last REVERSE)
if(first EQUAL -1 OR NOT first EQUAL last)
  message(FATAL_ERROR "'${RIGHT}' must occur exactly once in ${SOURCE}. "
                      "Update the mutant in tests/cuda/emulator/CMakeLists.txt.")
endif()
string(REPLACE "${RIGHT}" "${WRONG}" text "${text}")
file(WRITE "${OUTPUT}" "${text}")
