#include "data/record_tokens.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "base/text.h"
#include "data/dataset.h"
#include "data/text_reader.h"

namespace farspan {
namespace {

using Json = nlohmann::json;

// A fault in a row, which does not yet name the file and the line.
class RowFault : public Error {
 public:
  using Error::Error;
};

struct Span {
  size_t begin;
  size_t end;
};

// Short, and in ASCII. Lists and objects are not printed, since they may nest without limit.
std::string show_value(const Json& value) {
  constexpr size_t kShown = 40;
  if (value.is_structured()) return value.is_array() ? "a list" : "an object";
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kShown ? text.substr(0, kShown) + "..." : text;
}

std::string show_fields(const Json& row) {
  constexpr size_t kShown = 12;
  std::vector<std::string> names;
  for (auto field = row.begin(); field != row.end() && names.size() < kShown; ++field) {
    names.push_back(show_value(field.key()));
  }
  if (row.size() > kShown) names.push_back(fmt::format("{} more", row.size() - kShown));
  return names.empty() ? "no fields" : "only " + show_list(names, "and");
}

Json parse_row(const std::string& text) {
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    throw RowFault("the row is not valid JSON at its byte {}; mend or remove it", error.byte);
  } catch (const Json::out_of_range&) {
    throw RowFault("the row holds a number too large for JSON; mend or remove it");
  }
}

// Null counts as absent: tables write it for a column that only other rows have.
const Json* find_list(const Json& row, const char* name) {
  const auto found = row.find(name);
  if (found == row.end() || found->is_null()) return nullptr;
  if (!found->is_array()) {
    throw RowFault("\"{}\" is {}; it must be a list of whole numbers", name, show_value(*found));
  }
  return &*found;
}

const Json* find_list_beside(const Json& row, const char* name, const Json& ids) {
  const Json* list = find_list(row, name);
  if (list != nullptr && list->size() != ids.size()) {
    throw RowFault(R"("{}" has {} values and "input_ids" has {}; they must be equally long)", name,
                   list->size(), ids.size());
  }
  return list;
}

// The positions that are not padding.
Span find_attended(const Json& mask) {
  Span attended{0, 0};
  for (size_t i = 0; i < mask.size(); ++i) {
    const Json& flag = mask[i];
    if (flag == 0 || flag == false) continue;
    if (flag != 1 && flag != true) {
      throw RowFault("\"attention_mask\"[{}] is {}; it must be 0 or 1", i, show_value(flag));
    }
    if (attended.end == 0) {
      attended.begin = i;
    } else if (attended.end != i) {
      throw RowFault(
          "\"attention_mask\"[{}] is 0, and zeros may only mark padding at either end; "
          "to leave a token out of the loss, give it the label {}",
          attended.end, kIgnored);
    }
    attended.end = i + 1;
  }
  return attended;
}

std::vector<int32_t> read_tokens(const Json& list, std::string_view name, Span span,
                                 int64_t vocabulary) {
  const bool may_ignore = name == "labels";
  std::vector<int32_t> tokens;
  tokens.reserve(span.end - span.begin);
  for (size_t i = span.begin; i < span.end; ++i) {
    // Tables turn whole numbers into floats, so 5.0 is 5.
    const double value = list[i].is_number() ? list[i].get<double>() : std::nan("");
    if (value != std::floor(value)) {
      throw RowFault("\"{}\"[{}] is {}; it must be a whole number", name, i, show_value(list[i]));
    }
    if ((value < 0 || value >= static_cast<double>(vocabulary)) &&
        !(may_ignore && value == kIgnored)) {
      throw RowFault(
          "\"{}\"[{}] is {}, outside the model's vocabulary of 0 to {}; use the "
          "model's own tokenizer{}",
          name, i, show_value(list[i]), vocabulary - 1,
          may_ignore ? ", and -100 to ignore a token" : "");
    }
    tokens.push_back(static_cast<int32_t>(value));
  }
  return tokens;
}

// Other trainers take the loss by these fields. To pass over one would train on the prompts too.
void refuse_loss_masks(const Json& row) {
  for (const char* name : {"loss_mask", "completion_mask", "assistant_masks"}) {
    if (find_list(row, name) == nullptr) continue;
    throw RowFault(R"("{}" is not supported; give "labels", with {} for tokens to ignore)", name,
                   kIgnored);
  }
}

RecordTokens read_row(const Json& row, int64_t vocabulary) {
  const Json* ids = find_list(row, "input_ids");
  if (ids == nullptr) {
    throw RowFault(R"(the row needs a list "input_ids", and has {}; tokenize the rows first, or )"
                   "give plain text",
                   row.contains("input_ids") ? "null" : show_fields(row));
  }
  const Json* labels = find_list_beside(row, "labels", *ids);
  const Json* mask = find_list_beside(row, "attention_mask", *ids);
  if (labels == nullptr) refuse_loss_masks(row);

  const Span span = mask != nullptr ? find_attended(*mask) : Span{0, ids->size()};
  RecordTokens tokens{read_tokens(*ids, "input_ids", span, vocabulary)};
  if (labels != nullptr) tokens.labels = read_tokens(*labels, "labels", span, vocabulary);
  if (tokens.labels == tokens.ids) tokens.labels.clear();
  return tokens;
}

}  // namespace

RecordTokens tokenize_record(const Record& record, const fs::path& file, int64_t vocabulary) {
  try {
    return read_row(parse_row(record.text), vocabulary);
  } catch (const RowFault& fault) {
    refuse_line(file, record.line, fault.what());
  }
}

}  // namespace farspan
