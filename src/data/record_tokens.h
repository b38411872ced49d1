#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "base/file.h"
#include "data/fields.h"
#include "data/files.h"
#include "data/records.h"
#include "data/tokenizer.h"

namespace farspan {

// A tokenizer needs over a hundred bytes of memory for each byte of a text.
constexpr size_t kRowTextByteLimit = 8'000'000;

// A record's tokens, neither shifted nor truncated.
struct RecordTokens {
  Ids ids;
  Ids labels;  // one for each id, or none if the ids are their own labels
};

// Tokenizes the records of one file in batches, and emits them in their order. Throws InputError,
// naming the file and the line, for one that is not a valid row.
class RecordTokenizer {
 public:
  using Emit = std::function<void(const RecordTokens&)>;

  RecordTokenizer(const Tokenizer& tokenizer, const FieldNames& names, int64_t vocabulary,
                  fs::path file, FileKind kind, Emit emit);

  void push(const Record& record);
  void finish();

 private:
  struct Waiting {
    int64_t line;
    RowForm form;
    RecordTokens tokens;
    std::vector<Extent> supervised;  // of a chat
  };

  Waiting read(const Record& record);
  void check_vocabulary(const Waiting& row) const;
  [[noreturn]] void refuse(int64_t line, const std::string& fault) const;

  const Tokenizer& tokenizer_;
  const FieldNames& names_;
  int64_t vocabulary_;
  fs::path file_;
  FileKind kind_;
  Emit emit_;

  std::vector<Waiting> rows_;
  Texts texts_;  // of those rows, in their order: one for a text, two for a completion
  Texts chats_;
  size_t bytes_ = 0;
};

}  // namespace farspan
