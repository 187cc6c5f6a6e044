# Builds the page of --html into the simulator.
set(html_folder ${PROJECT_SOURCE_DIR}/sim/shardsim/report/html)
file(GLOB html_assets CONFIGURE_DEPENDS ${html_folder}/assets/*)
add_custom_command(
  OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/html_template.cpp
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/html_template
          -P ${html_folder}/bundle.cmake
  DEPENDS ${html_folder}/bundle.cmake ${html_assets}
  VERBATIM)
target_sources(shardsim_text_formats PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/html_template.cpp)
