#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace farspan {

enum class Field : uint8_t {
  kInputIds,
  kLabels,
  kAttentionMask,
  kMessages,
  kTools,
  kPrompt,
  kCompletion,
  kInstruction,
  kInput,
  kOutput,
  kText,
};
constexpr size_t kFieldCount = static_cast<size_t>(Field::kText) + 1;

// What a row is. One that has the fields of several forms is the first of them.
enum class RowForm : uint8_t { kIds, kChat, kCompletion, kAlpaca, kText };

// A name as it is compared: in lower case, with no spaces, hyphens or underscores.
std::string plain_name(std::string_view name);

// Other trainers take the loss by such a field. To pass over one would train on the prompts too.
bool is_loss_mask(std::string_view name);

// The names that the user's rows give to the fields.
class FieldNames {
 public:
  // `option` is the value of --fields, or empty. Throws InputError.
  explicit FieldNames(const std::string& option);

  std::optional<Field> field_of(std::string_view name) const;
  // Whether a table's column of this name bears on its rows.
  bool matters(std::string_view name) const { return field_of(name) || is_loss_mask(name); }
  const std::string& name_of(Field field) const { return names_[static_cast<size_t>(field)]; }

  // The forms whose required fields are all among `names`, in their order. With --fields, only
  // forms that it names a field of count, so a misspelt name never leads to another column.
  std::vector<RowForm> forms_of(const std::vector<std::string>& names) const;
  static std::vector<Field> required_by(RowForm form);

  // Why `names` make no form, and the remedy, as a predicate: "has only ...".
  std::string describe_lack(const std::vector<std::string>& names) const;

  // The same for options that mean the same.
  std::string identity() const;

 private:
  void rename(std::string_view item, const std::string& option);
  bool allows(RowForm form) const;

  std::array<std::string, kFieldCount> names_;
  std::array<std::string, kFieldCount> plain_;
  std::vector<Field> renamed_;
};

}  // namespace farspan
