#pragma once

#include <cstddef>
#include <span>

#include "shardsim/data/file_layout.h"

namespace shardsim {

inline constexpr std::size_t kCriteoDenseCount = 13;
inline constexpr std::size_t kCriteoFeatureCount = 26;

using TextRows = std::span<const TextRow>;

/// Says which columns of a table are the label, dense values and features: as in Criteo, as in
/// MovieLens, or each a feature of its name. Throws InputError if the samples do not fit `format`.
[[nodiscard]] FileLayout with_meanings(FileLayout layout, TextRows samples, FileFormat format,
                                       const SourceLocation& location);

}  // namespace shardsim
