# Joins the assets of --html into OUTPUT.html, and writes that as a C++ array into OUTPUT.cpp.
# Usage: cmake -DOUTPUT=PATH -P bundle.cmake
cmake_minimum_required(VERSION 3.22)
set(assets ${CMAKE_CURRENT_LIST_DIR}/assets)

function(join_assets suffix result)
  file(GLOB files ${assets}/*.${suffix})
  set(joined "\n")
  foreach(file IN LISTS files)
    file(READ ${file} text)
    string(APPEND joined "${text}")
  endforeach()
  set(${result} "${joined}" PARENT_SCOPE)
endfunction()

# The page's policy names its one script and its one style by SHA-256, in base 64.
function(policy_hash text result)
  set(digits ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/)
  string(SHA256 hex "${text}")
  set(encoded "")
  foreach(at RANGE 0 63 3)
    string(SUBSTRING "${hex}00" ${at} 3 twelve_bits)
    foreach(shift IN ITEMS 6 0)
      math(EXPR value "(0x${twelve_bits} >> ${shift}) & 63")
      string(SUBSTRING ${digits} ${value} 1 digit)
      string(APPEND encoded ${digit})
    endforeach()
  endforeach()
  string(SUBSTRING ${encoded} 0 43 encoded)
  set(${result} "sha256-${encoded}=" PARENT_SCOPE)
endfunction()

join_assets(css STYLE)
join_assets(js SCRIPT)
set(SCRIPT "'use strict';${SCRIPT}")
policy_hash("${STYLE}" STYLE_HASH)
policy_hash("${SCRIPT}" SCRIPT_HASH)
file(READ ${assets}/page.html page)
string(CONFIGURE "${page}" page @ONLY)
file(WRITE ${OUTPUT}.html "${page}")

file(READ ${OUTPUT}.html bytes HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
file(WRITE ${OUTPUT}.cpp "#include <string_view>

namespace shardsim::sim::html {
std::string_view page_template() {
  static const unsigned char kBytes[] = {${bytes}};
  return {reinterpret_cast<const char*>(kBytes), sizeof(kBytes)};
}
}
")
