#include "frontends/cli/options.h"

#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <sstream>

#include "base/error.h"
#include "base/text.h"

namespace farspan {
namespace {

// Reads the words of one option into a field of any type.
struct Reader {
  const Option& option;
  const std::vector<std::string>& words;
  const std::string& where;

  [[noreturn]] void refuse(const std::string& rule) const {
    throw InputError("{} is '{}'; it must be {}", where, fmt::join(words, " "), rule);
  }

  const std::string& only_word() const {
    if (words.size() != 1) refuse("one value");
    return words[0];
  }

  template <typename Number>
  Number number(const std::string& word) const {
    Number value{};
    const char* end = word.data() + word.size();
    const auto [stop, error] = std::from_chars(word.data(), end, value);
    const auto as_double = static_cast<double>(value);
    if (error == std::errc() && stop == end && as_double >= option.least &&
        as_double <= option.most) {
      return value;
    }
    const char* kind = std::is_integral_v<Number> ? "a whole number" : "a number";
    refuse(option.most < 1e15 || (std::isfinite(as_double) && as_double > option.most)
               ? fmt::format("{} from {} to {}", kind, option.least, option.most)
               : fmt::format("{} of at least {}", kind, option.least));
  }

  void operator()(bool& value) const {
    if (only_word() != "true" && only_word() != "false") refuse("true or false");
    value = only_word() == "true";
  }
  void operator()(int64_t& value) const { value = number<int64_t>(only_word()); }
  void operator()(double& value) const { value = number<double>(only_word()); }
  void operator()(std::string& value) const {
    const std::vector<std::string> choices = split(option.value, '|');
    // Words in capitals, as in FILE|MODEL, stand for any value.
    const bool is_choice =
        choices.size() > 1 && std::isupper(static_cast<uint8_t>(choices[0][0])) == 0;
    if (is_choice && std::ranges::find(choices, only_word()) == choices.end()) {
      refuse(show_list(choices, "or"));
    }
    if (only_word().empty()) refuse("a name that is not empty");
    value = only_word();
  }
  void operator()(std::vector<std::string>& value) const { value = words; }
  void operator()(Shares& value) const {
    value = {words == std::vector<std::string>{"auto"}};
    if (!value.is_auto) (*this)(value.values);
  }
  template <typename Number>
  void operator()(std::vector<Number>& value) const {
    value.clear();
    for (const std::string& word : words) {
      for (const std::string& part : split(word, ',')) value.push_back(number<Number>(part));
    }
  }
};

std::string toml_string(const std::string& text) {
  std::ostringstream quoted;
  quoted << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return quoted.str();
}

struct Writer {
  const Option& option;

  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(int64_t value) const {
    return static_cast<double>(value) < option.least ? "" : std::to_string(value);
  }
  std::string operator()(double value) const {
    return value < option.least ? "" : fmt::format("{}", value);
  }
  std::string operator()(const std::string& value) const {
    return value.empty() ? "" : toml_string(value);
  }
  std::string operator()(const Shares& shares) const {
    return shares.is_auto ? toml_string("auto") : (*this)(shares.values);
  }
  template <typename Item>
  std::string operator()(const std::vector<Item>& values) const {
    std::vector<std::string> items;
    items.reserve(values.size());
    for (const Item& value : values) items.push_back((*this)(value));
    return items.empty() ? "" : fmt::format("[{}]", fmt::join(items, ", "));
  }
};

}  // namespace

std::string_view command_name(Command command) {
  constexpr std::array kNames = {"",         "train",   "cloud", "coordinator", "eval",
                                 "generate", "inspect", "audit", "plan",        "export",
                                 "report",   "keygen",  "doctor"};
  return kNames.at(static_cast<size_t>(command));
}

const Option* find_option(std::string_view name) {
  const auto found = std::ranges::find_if(
      option_table(), [&](const Option& option) { return name == option.name; });
  return found == option_table().end() ? nullptr : &*found;
}

void Option::set(Options& options, const std::vector<std::string>& words,
                 const std::string& where) const {
  std::visit([&](auto member) { Reader{*this, words, where}(options.*member); }, field);
  options.given.insert(name);
}

std::string Option::show(const Options& options) const {
  return std::visit([&](auto member) { return Writer{*this}(options.*member); }, field);
}

std::string Option::word(const Options& options) const {
  std::string text = show(options);
  std::erase_if(text,
                [](char c) { return std::string_view("\"[] ").find(c) != std::string::npos; });
  return text;
}

std::string show_options(const Options& options) {
  std::string text;
  for (const Option& option : option_table()) {
    const std::string value = option.show(options);
    if (!value.empty() && option.is_for(options.command))
      text += fmt::format("{} = {}\n", option.name, value);
  }
  return text;
}

std::map<std::string, std::string> settings_of(const Options& options, Scope scope) {
  std::map<std::string, std::string> settings;
  for (const Option& option : option_table()) {
    if (option.scope < scope) continue;
    const std::string value = option.show(options);
    settings[fmt::format("--{}", option.name)] = value.empty() ? "not given" : value;
  }
  return settings;
}

}  // namespace farspan
