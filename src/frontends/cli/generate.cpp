#include "frontends/cli/generate.h"

#include <ATen/Parallel.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <cstdio>
#include <iostream>

#include "base/console.h"
#include "base/error.h"
#include "base/hash.h"
#include "base/json.h"
#include "frontends/cli/devices.h"
#include "frontends/cli/find_model.h"
#include "frontends/cli/inputs.h"
#include "models/changes.h"
#include "models/generator.h"

namespace farspan {
namespace {

constexpr std::string_view kUnfinishedCharacter = "\xef\xbf\xbd";

// Prints an answer as it grows. A token's text depends on those before it, so all are decoded.
class StreamPrinter {
 public:
  StreamPrinter(const Tokenizer& tokenizer, Ids prompt)
      : tokenizer_(tokenizer), ids_(std::move(prompt)), shown_(text().size()) {}

  void add(int32_t token) {
    ids_.push_back(token);
    const std::string all = text();
    if (!all.ends_with(kUnfinishedCharacter)) show(all);
  }

  // Returns the answer.
  std::string finish() {
    show(text());
    std::puts("");
    std::fflush(stdout);
    return answer_;
  }

 private:
  std::string text() const { return tokenizer_.decode(ids_, /*keep_special=*/false); }

  void show(const std::string& all) {
    if (all.size() <= shown_) return;
    std::fwrite(all.data() + shown_, 1, all.size() - shown_, stdout);
    std::fflush(stdout);
    answer_ += all.substr(std::exchange(shown_, all.size()));
  }

  const Tokenizer& tokenizer_;
  Ids ids_;
  size_t shown_;
  std::string answer_;
};

class Conversation {
 public:
  // The images go with the user's first turn.
  Conversation(const Tokenizer& tokenizer, const std::string& system, Texts images = {})
      : tokenizer_(tokenizer), images_(std::move(images)) {
    if (!system.empty()) add("system", system);
  }

  void add(const char* role, const std::string& content) {
    messages_.push_back({{"role", role}, {"content", to_valid_utf8(content)}});
  }

  // The messages so far, and the opening of the assistant's turn.
  RowTokens prompt() const {
    const std::string text = tokenizer_.render_prompt(messages_.dump(), std::ssize(images_));
    RowTokens row{tokenizer_.encode({text}).at(0)};
    if (images_.empty()) return row;
    return tokenizer_.add_images({text, images_, fs::current_path(), default_cache()}, row.ids, {});
  }

 private:
  const Tokenizer& tokenizer_;
  Texts images_;
  OrderedJson messages_;
};

// Skips empty lines. Returns false at the end of the input.
bool read_turn(std::string& line) {
  do {
    if (::isatty(STDIN_FILENO) != 0) std::fputs("> ", stderr);
    if (!std::getline(std::cin, line)) return false;
    if (line.ends_with('\r')) line.pop_back();
  } while (line.empty());
  return true;
}

void check_generation(const Options& options) {
  if (options.model.empty() || (options.prompt.empty() && !options.chat)) {
    throw InputError(
        "--model and --prompt are required, or --chat for a conversation; see farspan generate "
        "--help");
  }
  if (!options.chat && (!options.system.empty() || !options.chat_template.empty())) {
    throw InputError("{} needs --chat", options.system.empty() ? "--chat-template" : "--system");
  }
  if (options.top_p < 1 && options.temperature == 0) {
    throw InputError("--top-p {} has no effect without a --temperature, such as 1", options.top_p);
  }
}

}  // namespace

void run_generate(Options options, Host& host) {
  options.chat = options.chat || !options.image.empty();
  check_generation(options);
  if (options.threads > 0) at::set_num_threads(static_cast<int>(options.threads));
  ModelSource model = model_of(options, {}, host);
  if (!options.image.empty() && !model.architecture->sees_images)
    throw InputError("--image needs a vision-language model, and {} is none", options.model);
  const ModelTokenizer lazy(options.model, model.assets, host.libraries());
  for (const auto& warning : {warn_of_missing_weights(options, model),
                              warn_of_missing_tokenizer(options.model, model, lazy)}) {
    if (warning) model.warnings.push_back(*warning);
  }
  for (const std::string& warning : model.warnings) Console().warn(warning);
  const Tokenizer& tokenizer = lazy.get();
  if (options.chat) {
    // A template that fails should do so before the weights are loaded and the user has typed.
    Conversation probe(tokenizer, options.system, options.image);
    probe.add("user", "Hello");
    probe.prompt();
    if (const std::optional<int32_t> token = tokenizer.end_of_turn()) add_end_token(model, *token);
  }

  const auto seed = static_cast<uint64_t>(options.seed);
  expect_many_attention_shapes();
  Generator generator(model, seed,
                      at::dtype(compute_dtype(options)).device(open_device(options, 0)));
  Sampling sampling{options.temperature, options.top_p, seed};
  const ImageLoader loader =
      options.image.empty() ? ImageLoader() : host.open_images(options.model, model.assets);
  const auto answer = [&](const RowTokens& prompt) {
    StreamPrinter printer(tokenizer, prompt.ids);
    const NamedTensors images =
        prompt.images ? loader.load({{std::ssize(prompt.ids)}, {prompt.images}}) : NamedTensors();
    generator.continue_from(prompt.ids, images, options.max_tokens, sampling,
                            [&](int32_t token) { printer.add(token); });
    sampling.seed = mix(sampling.seed, 0);  // so that the next answer has draws of its own
    return printer.finish();
  };
  if (!options.chat) {
    const std::string text = lazy.reads_bytes() ? options.prompt : to_valid_utf8(options.prompt);
    answer({tokenizer.frame_prompt(tokenizer.encode({text}).at(0))});
    return;
  }
  Conversation conversation(tokenizer, options.system, options.image);
  for (std::string turn = options.prompt; !options.prompt.empty() || read_turn(turn);) {
    conversation.add("user", turn);
    conversation.add("assistant", answer(conversation.prompt()));
    if (!options.prompt.empty()) return;
  }
}

}  // namespace farspan
