#include "cli/arguments.h"

#include <toml++/toml.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/file.h"

namespace farspan {
namespace {

constexpr int64_t kConfigByteLimit = 1 << 20;

std::vector<std::string> option_names(const char* prefix) {
  std::vector<std::string> names;
  for (const Option& option : option_table()) names.push_back(prefix + std::string(option.name));
  return names;
}

// A value of a config file, as it would be typed after its flag.
void add_words(const toml::node& node, const std::string& where, std::vector<std::string>& words) {
  if (const toml::array* items = node.as_array()) {
    for (const toml::node& item : *items) add_words(item, where, words);
  } else if (const auto* text = node.as_string()) {
    words.push_back(text->get());
  } else if (const auto* whole = node.as_integer()) {
    words.push_back(std::to_string(whole->get()));
  } else if (const auto* number = node.as_floating_point()) {
    words.push_back(fmt::format("{}", number->get()));
  } else if (const auto* truth = node.as_boolean()) {
    words.emplace_back(truth->get() ? "true" : "false");
  } else {
    throw InputError("{} must be a string, a number, true, false or a list", where);
  }
}

[[noreturn]] void refuse_other_commands(const std::string& what, bool cloud) {
  throw InputError("{} is not for farspan {}", what,
                   cloud ? "cloud, which is told the job by the edge and takes no data"
                         : "train, but for farspan cloud");
}

void read_config(const std::string& path, bool cloud, Options& options) {
  toml::table table;
  try {
    table = toml::parse(read_file(path, kConfigByteLimit));
  } catch (const toml::parse_error& error) {
    throw InputError("{}:{}: not valid TOML in UTF-8: {}", path, error.source().begin.line,
                     error.description());
  }
  std::map<std::string, std::string> spellings;
  for (const auto& [key, value] : table) {
    const std::string where = fmt::format("{}:{}: {}", path, value.source().begin.line, key.str());
    std::string name(key.str());
    std::ranges::replace(name, '_', '-');
    const auto option =
        std::ranges::find_if(option_table(), [&](const Option& o) { return name == o.name; });
    if (option == option_table().end()) {
      throw InputError("{} is not an option{}", where,
                       value.is_table() ? "; the keys are the flags' names, with no sections"
                                        : suggestion(name, option_names("")));
    }
    if (!option->is_for(cloud)) refuse_other_commands(where, cloud);
    if (const auto [first, fresh] = spellings.emplace(name, key.str()); !fresh) {
      throw InputError("{} is given twice, also as {}", where, first->second);
    }
    std::vector<std::string> words;
    add_words(value, where, words);
    option->set(options, words, where);
  }
}

void declare(CLI::App& command, const Option& option) {
  const std::string flag = std::string("--") + option.name;
  const std::string usual = option.is_switch() ? "" : option.show(Options{});
  std::string help = option.help;
  if (!usual.empty())
    help += fmt::format(" (default: {})", CLI::detail::find_and_replace(usual, "\"", ""));
  CLI::Option* declared = option.is_switch() ? command.add_flag(flag) : command.add_option(flag);
  declared->description(help)->group(option.section);
  if (option.takes_files()) {
    declared->expected(1, -1)->allow_extra_args()->take_all();
  } else {
    declared->take_last();
  }
  if (!option.is_switch()) declared->type_name(option.value);
}

void declare_all(CLI::App& command, bool cloud, std::string& config) {
  command.add_option("--config", config, "A TOML file whose keys are these flags; flags win")
      ->type_name("FILE");
  for (const Option& option : option_table()) {
    if (option.is_for(cloud)) declare(command, option);
  }
}

Options read_options(const CLI::App& command, bool cloud, const std::string& config) {
  Options options;
  if (!config.empty()) read_config(config, cloud, options);
  // Either flag overrides both of the file's ways to say when to stop.
  if (!cloud && command.count("--steps") + command.count("--epochs") > 0)
    options.steps = options.epochs = 0;
  // And --wire overrides the file's three wires.
  if (command.count("--wire") > 0) {
    options.grad_wire = options.weight_wire = options.activation_wire = "";
  }
  for (const Option& option : option_table()) {
    const std::string flag = std::string("--") + option.name;
    const CLI::Option* given = command.get_option_no_throw(flag);
    if (given != nullptr && given->count() > 0) option.set(options, given->reduced_results(), flag);
  }
  return options;
}

[[noreturn]] void refuse_word(const CLI::App& program, const std::string& word) {
  if (program.get_subcommands().empty()) {
    throw InputError("'{}' is not a command; the commands are train, cloud, keygen and export",
                     word);
  }
  const std::string command = program.get_subcommands().front()->get_name();
  const std::string flag = word.substr(0, word.find('='));
  const bool trains = command == "train" || command == "cloud";
  const std::vector<std::string> flags = option_names("--");
  if (trains && std::ranges::find(flags, flag) != flags.end()) {
    refuse_other_commands(flag, command == "cloud");
  }
  const std::string hint = trains ? suggestion(flag, flags) : "";
  throw InputError("farspan {} does not take {}{}", command, flag,
                   hint.empty() ? fmt::format("; see farspan {} --help", command) : hint);
}

}  // namespace

Invocation parse_arguments(const std::vector<std::string>& arguments) {
  using enum Invocation::Command;
  Invocation invocation;
  CLI::App program("Train one transformer on machines that are unequal and far apart.", "farspan");
  program.set_version_flag("--version", "farspan " FARSPAN_VERSION);
  program.allow_extras()->require_subcommand(0, 1);
  program.get_formatter()->column_width(30);

  CLI::App& train = *program.add_subcommand("train", "Train or fine-tune a model");
  std::string config;
  declare_all(train, /*cloud=*/false, config);
  CLI::App& cloud = *program.add_subcommand("cloud", "Run the middle of the model for an edge");
  declare_all(cloud, /*cloud=*/true, config);

  CLI::App& keygen = *program.add_subcommand("keygen", "Make the keys of an edge and its cloud");
  keygen.add_option("--out", invocation.options.out, "The folder for edge.pem and cloud.pem")
      ->required()
      ->type_name("DIR");

  CLI::App& convert =
      *program.add_subcommand("export", "Write a checkpoint as a Hugging Face folder");
  convert
      .add_option("CHECKPOINT", invocation.operand, "A checkpoint, or a run's --out for its newest")
      ->required()
      ->type_name("");
  convert.add_option("--out", invocation.options.out, "The folder to write")
      ->required()
      ->type_name("DIR");
  convert.add_option("--dtype", invocation.options.dtype, "Of the weights (default: fp32)")
      ->check(CLI::IsMember({"fp32", "bf16"}));

  try {
    program.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForVersion& version) {
    return {kPrint, {}, version.what()};
  } catch (const CLI::CallForHelp&) {
    return {kPrint, {}, program.help()};
  } catch (const CLI::ParseError& error) {
    throw InputError("{}", error.what());
  }
  if (const std::vector<std::string> extra = program.remaining(true); !extra.empty()) {
    refuse_word(program, extra.front());
  }
  if (train.parsed()) return {kTrain, read_options(train, /*cloud=*/false, config), {}};
  if (cloud.parsed()) return {kCloud, read_options(cloud, /*cloud=*/true, config), {}};
  if (!keygen.parsed() && !convert.parsed()) throw InputError("give a command; see farspan --help");
  invocation.command = keygen.parsed() ? kKeygen : kExport;
  return invocation;
}

}  // namespace farspan
