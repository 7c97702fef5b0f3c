# This stands in for ampguard in command_test.py. It names its programs and tests as cmake/harness.cmake does, and compiles
# nothing. Each line of the file `tests` is PROGRAM:BACKEND:ACTION, and act.py explains the actions.
cmake_minimum_required(VERSION 3.24)
project(tiny LANGUAGES NONE)
enable_testing()

set(act python3 -S "${PROJECT_SOURCE_DIR}/act.py" "${PROJECT_SOURCE_DIR}/..")
file(STRINGS tests lines)
foreach(line IN LISTS lines)
  string(REPLACE ":" ";" line "${line}")
  list(POP_FRONT line name backend action)
  string(REPLACE "/" "." target "${name}")
  set(label lib)
  if(NOT name MATCHES "^(kernels|lib)/")
    set(label cases)
    set(target case.${target})
  endif()
  if(backend STREQUAL "memcheck")
    add_test(NAME sanitizer/${name}/memcheck CONFIGURATIONS Sanitize COMMAND ${act} sanitizer/${name}/memcheck ${action})
    set_tests_properties(sanitizer/${name}/memcheck PROPERTIES LABELS sanitizer)
    continue()
  endif()

  set(list "${PROJECT_BINARY_DIR}/tests/${target}.cmake")
  if(NOT target IN_LIST targets)
    list(APPEND targets ${target})
    file(WRITE "${list}.in" "")
    file(WRITE "${list}.include" "include([[${list}]] OPTIONAL RESULT_VARIABLE built)\nif(NOT built)\n"
         "add_test(${name}/not_built false)\nset_tests_properties(${name}/not_built PROPERTIES LABELS ${label})\nendif()\n")
    set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${list}.include")
    add_custom_command(OUTPUT ${target} COMMAND ${act} ${target} compile COMMAND cp object ${target}
                       COMMAND cp "${list}.in" "${list}" DEPENDS object VERBATIM)
  endif()
  file(APPEND "${list}.in" "add_test(${name}/${backend} python3 -S act.py .. ${name}/${backend} ${action})\n"
       "set_tests_properties(${name}/${backend} PROPERTIES LABELS ${label} WORKING_DIRECTORY [[${PROJECT_SOURCE_DIR}]])\n")
  if(action STREQUAL "timeout")
    file(APPEND "${list}.in" "set_tests_properties(${name}/${backend} PROPERTIES TIMEOUT 2)\n")
  endif()
endforeach()

add_custom_command(OUTPUT object COMMAND ${act} object compile COMMAND cp "${PROJECT_SOURCE_DIR}/input" object
                   DEPENDS input VERBATIM)
add_custom_command(OUTPUT ampguard_bench COMMAND cp "${PROJECT_SOURCE_DIR}/act.py" ampguard_bench VERBATIM)
add_custom_target(programs ALL DEPENDS ${targets})
add_custom_target(benchmark DEPENDS ampguard_bench)
