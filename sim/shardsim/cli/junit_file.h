#pragma once

#include "shardsim/cli/output_file.h"

namespace shardsim::cli {

struct JunitFile : OutputFile {
  JunitFile(const Arguments& arguments, const std::vector<std::string>& inputs)
      : OutputFile(arguments, "--junit", inputs) {}
};

}  // namespace shardsim::cli
