#include "frontends/cli/arguments.h"

#include <toml++/toml.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/file.h"
#include "base/suggestion.h"
#include "base/text.h"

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

[[noreturn]] void refuse_other_commands(const std::string& what, Command command) {
  const std::string_view name = command_name(command);
  std::string reason = fmt::format("; see farspan {} --help", name);
  if (command == Command::kCloud)
    reason = ", which gets the job's settings from the edge and takes no data";
  if (command == Command::kCoordinator)
    reason.insert(0, ", since each site has its own data, batch and layout");
  throw InputError("{} is not for farspan {}{}", what, name, reason);
}

void read_config(const std::string& path, Options& options) {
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
    const Option* option = find_option(name);
    if (option == nullptr) {
      throw InputError("{} is not an option{}", where,
                       value.is_table() ? "; the keys are the flags' names, with no sections"
                                        : suggestion(name, option_names("")));
    }
    if (!option->is_for(options.command)) refuse_other_commands(where, options.command);
    if (const auto [first, fresh] = spellings.emplace(name, key.str()); !fresh) {
      throw InputError("{} is given twice, also as {}", where, first->second);
    }
    std::vector<std::string> words;
    add_words(value, where, words);
    option->set(options, words, where);
  }
}

Command command_of(const CLI::App& command) {
  auto found = Command::kNone;
  while (command_name(found) != command.get_name())
    found = static_cast<Command>(static_cast<int>(found) + 1);
  return found;
}

void declare(CLI::App& command, const Option& option) {
  const std::string flag = std::string("--") + option.name;
  const std::string usual = option.is_switch() ? "" : option.show(Options{});
  std::string help = option.help;
  if (!usual.empty() && help.find("(default: ") == std::string::npos)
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

void declare_all(CLI::App& command, std::string& config) {
  command.add_option("--config", config, "A TOML file whose keys are these flags; flags win")
      ->type_name("FILE");
  for (const Option& option : option_table()) {
    if (option.is_for(command_of(command))) declare(command, option);
  }
}

Options read_options(const CLI::App& command, const std::string& config) {
  Options options{command_of(command)};
  if (!config.empty()) read_config(config, options);
  const auto has = [&](const char* flag) {
    const CLI::Option* option = command.get_option_no_throw(flag);
    return option != nullptr && option->count() > 0;
  };
  // Either flag overrides both of the file's ways to say when to stop.
  if (has("--steps") || has("--epochs")) options.steps = options.epochs = 0;
  // And --wire overrides the file's three wires.
  if (has("--wire")) options.grad_wire = options.weight_wire = options.activation_wire = "";
  for (const Option& option : option_table()) {
    const std::string flag = std::string("--") + option.name;
    const CLI::Option* given = command.get_option_no_throw(flag);
    if (given != nullptr && given->count() > 0) option.set(options, given->reduced_results(), flag);
  }
  return options;
}

bool uses_table(const CLI::App& command) {
  return command.get_option_no_throw("--config") != nullptr;
}

[[noreturn]] void refuse_word(const CLI::App& program, const std::string& word) {
  if (program.get_subcommands().empty()) {
    std::vector<std::string> names;
    for (const CLI::App* command : program.get_subcommands({}))
      names.push_back(command->get_name());
    throw InputError("'{}' is not a command; the commands are {}", word, show_list(names, "and"));
  }
  const CLI::App& command = *program.get_subcommands().front();
  const std::string flag = word.substr(0, word.find('='));
  const std::vector<std::string> flags = option_names("--");
  if (uses_table(command) && std::ranges::find(flags, flag) != flags.end()) {
    refuse_other_commands(flag, command_of(command));
  }
  const std::string hint = uses_table(command) ? suggestion(flag, flags) : "";
  throw InputError(
      "farspan {} does not take {}{}", command.get_name(), flag,
      hint.empty() ? fmt::format("; see farspan {} --help", command.get_name()) : hint);
}

void declare_tools(CLI::App& program, Invocation& invocation) {
  Options& options = invocation.options;
  program.add_subcommand("doctor", "Check this machine: PyTorch, GPUs, kernels and a short run");

  CLI::App& keygen = *program.add_subcommand(
      "keygen", "Make the keys of an edge and its cloud, or of a coordinator and its sites");
  keygen.add_option("--out", options.out, "The folder for the key files")
      ->required()
      ->type_name("DIR");
  keygen
      .add_option("--sites", invocation.keys.added,
                  "Write NAME.pem for each site, and make coordinator.pem or add them to it "
                  "(default: write edge.pem and cloud.pem)")
      ->delimiter(',')
      ->type_name("NAME,...");
  keygen
      .add_option("--withdraw", invocation.keys.withdrawn,
                  "Take these sites out of coordinator.pem; a running coordinator drops them")
      ->delimiter(',')
      ->type_name("NAME,...");
  keygen
      .add_option(
          "--days", invocation.keys.days,
          "The new keys expire after this many days, except a coordinator's (default: never)")
      ->check(CLI::Range(1e-5, 36500.0).description(""))
      ->type_name("N");

  CLI::App& convert = *program.add_subcommand(
      "export", "Write a checkpoint as a Hugging Face folder or a peft adapter");
  convert
      .add_option("CHECKPOINT", invocation.operands,
                  "A checkpoint, a run's --out for its newest, or an adapter to merge; then the "
                  "other site's, if an edge has no mirror of it")
      ->required()
      ->expected(1, 2)
      ->type_name("");
  convert.add_option("--out", options.out, "The folder to write")->required()->type_name("DIR");
  convert.add_option("--dtype", options.dtype, "The dtype of the weights (default: fp32)")
      ->check(CLI::IsMember({"fp32", "bf16"}));
  convert
      .add_option("--model", options.model,
                  "The base model of a LoRA run, to merge its adapter into")
      ->type_name("MODEL");

  CLI::App& report = *program.add_subcommand("report", "Show runs on one HTML page");
  report.add_option("OUT", invocation.operands, "The --out folder of each run")
      ->required()
      ->type_name("");
  report
      .add_option("--out", options.out,
                  "The page to write (default: report.html in the first run's folder)")
      ->type_name("FILE");
}

}  // namespace

Invocation parse_arguments(const std::vector<std::string>& arguments) {
  Invocation invocation;
  CLI::App program("Train one transformer on machines that are unequal and far apart.", "farspan");
  program.set_version_flag("--version", "farspan " FARSPAN_VERSION);
  program.allow_extras()->require_subcommand(0, 1);
  program.get_formatter()->column_width(30);

  std::string config;
  for (const auto& [name, help] :
       {std::pair{"train", "Train or fine-tune a model"},
        {"cloud", "Run the middle layers of the model for an edge"},
        {"coordinator", "Join many sites, each with its own data, in training one model"},
        {"eval", "Measure a model's loss and perplexity on some data"},
        {"generate", "Continue a prompt, or chat"},
        {"inspect", "Show samples as the model will see them, with the loss mask"},
        {"audit", "Measure how much of the data a cloud could recover from an edge's activations"},
        {"plan", "Predict which parallel layout is fastest on some machines"}}) {
    declare_all(*program.add_subcommand(name, help), config);
  }
  declare_tools(program, invocation);

  try {
    program.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForVersion& version) {
    return {{Command::kNone}, {version.what()}};
  } catch (const CLI::CallForHelp&) {
    return {{Command::kNone}, {program.help()}};
  } catch (const CLI::ParseError& error) {
    throw InputError("{}", error.what());
  }
  if (const std::vector<std::string> extra = program.remaining(true); !extra.empty()) {
    refuse_word(program, extra.front());
  }
  if (program.get_subcommands().empty()) throw InputError("give a command; see farspan --help");
  const CLI::App& command = *program.get_subcommands().front();
  if (uses_table(command)) return {read_options(command, config), {}};
  invocation.options.command = command_of(command);
  return invocation;
}

}  // namespace farspan
