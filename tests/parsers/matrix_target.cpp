// The input is a .npy or safetensors file and then, for one with several tensors, a tensor's name.
#include "shardsim/checkpoint/matrix_header.h"
#include "shardsim/os/format_error.h"
#include "shardsim/runtime/memory_file_system.h"
#include "tests/parsers/target.h"

namespace shardsim::test::parsers {

bool run_matrix(std::string_view input) {
  const std::vector<std::string> parts = parts_of(input, 2);
  sim::MemoryFileSystem files;
  files.create("input")->write(parts[0]);
  const std::unique_ptr<FileReader> file = files.open("input");
  io::MatrixHeader matrix;
  try {
    matrix = io::read_matrix_header(*file, parts[1]);
  } catch (const io::FormatError& error) {
    // The caller adds the file's name and the remedy.
    require(*error.what() != '\0', "a refusal has a cause");
    return false;
  }
  require(matrix.offset > 0 && matrix.row_count >= 0 && matrix.column_count >= 0,
          "a matrix has a place and a shape");
  require(__int128{matrix.row_count} * matrix.column_count <=
                  (file->size() - matrix.offset) / matrix.element_bytes() &&
              matrix.offset <= file->size(),
          "a matrix lies within its file");
  return true;
}

}  // namespace shardsim::test::parsers
