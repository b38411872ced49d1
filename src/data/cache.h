#pragma once

#include "data/dataset.h"
#include "data/files.h"
#include "data/token_file.h"

namespace farspan {

// The tokens of one file of text or rows: from the cache if it has them whole, else prepared and
// put there. Of the threads and processes that ask at once, one prepares and the others wait.
TokenFile load_tokens(const fs::path& file, FileKind kind, const DataSource& source);

}  // namespace farspan
