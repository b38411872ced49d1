#include "frontends/cli/inputs.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/error.h"
#include "base/text.h"
#include "frontends/cli/find_model.h"
#include "frontends/cli/resolve.h"
#include "frontends/cli/site_job.h"
#include "frontends/cli/trainable.h"
#include "models/changes.h"

namespace farspan {
namespace {

constexpr int64_t kByteValues = 256;

std::pair<Dataset, Dataset> hold_out(const Dataset& data, double fraction) {
  // Without the margin, 0.07 of 100 would be rounded up to 8.
  const auto count = static_cast<int64_t>(std::ceil(fraction * data.size() * (1 - 1e-12)));
  if (count < data.size()) return data.hold_out(count);
  throw InputError(
      "--eval-fraction {} of {} leaves nothing to train on; lower it, or give more data", fraction,
      counted(data.size(), "sample"));
}

// A base model's own end token may never occur in its chats, and it may never have seen theirs.
void teach_to_stop(JobInputs& inputs, int32_t closing_token) {
  if (std::ranges::count(end_tokens_of(inputs.model), closing_token) > 0) return;
  add_end_token(inputs.model, closing_token);
  const Architecture& model = *inputs.model.architecture;
  const std::string head = model.tied ? model.embedding : model.head;
  if (!inputs.order.trains || resolve_lora(inputs.options, model).trains(head)) return;
  inputs.warnings.push_back(fmt::format(
      "the chat template closes answers with token {}, which was no end token of this model, and "
      "the head is frozen, so the "
      "result may not learn to stop; {}",
      closing_token,
      inputs.options.lora_rank > 0 ? "train the head too, with --lora-targets all-linear,lm_head"
                                   : "leave the head out of --freeze"));
}

void read_data(JobInputs& inputs, DataSource source) {
  const Options& options = inputs.options;
  const auto read = [&](const std::vector<std::string>& files, const Split& split) {
    source.files.assign(files.begin(), files.end());
    source.split = split;
    Dataset dataset(source);
    for (const std::string& warning : dataset.warnings()) {
      if (std::ranges::count(inputs.warnings, warning) == 0) inputs.warnings.push_back(warning);
    }
    return dataset;
  };
  // Held-out data that is a split of --data must not be trained on.
  const bool shares_files = options.eval_data.empty() && !options.eval_split.empty();
  Dataset data = read(options.data, {.name = options.split, .one_only = shares_files});
  if (data.has_text()) {
    if (const auto warning =
            warn_of_missing_tokenizer(options.model, inputs.model, source.tokenizer))
      inputs.warnings.push_back(*warning);
  }

  if (const std::optional<int32_t> token = data.end_of_turn()) {
    teach_to_stop(inputs, *token);
  } else if (!options.chat_template.empty() && !data.has_chats()) {
    inputs.warnings.emplace_back(
        "no row of --data is a chat, so none is formatted by --chat-template; give rows of "
        "messages");
  }

  if (options.eval_fraction > 0) {
    std::tie(data, inputs.held_out) = hold_out(data, options.eval_fraction);
  } else if (inputs.order.evaluates) {
    inputs.held_out = read(options.eval_data.empty() ? options.data : options.eval_data,
                           {"--eval-split", options.eval_split, "test"});
  }
  if (inputs.held_out) {
    const Dataset& held_out = *inputs.held_out;
    if (const int64_t shared = count_shared_samples(data, held_out, source.on_progress);
        shared > 0) {
      inputs.warnings.push_back(
          fmt::format("{} of the {} of held-out data {} also in --data, so the held-out loss will "
                      "look better than it is; {}",
                      shared, counted(held_out.size(), "sample"), shared == 1 ? "is" : "are",
                      options.eval_fraction > 0 ? "remove the duplicates"
                                                : "give other files, or use --eval-fraction"));
    }
  }
  inputs.data = std::move(data);
}

}  // namespace

JobInputs prepare_inputs(const Options& options, int ranks, Host& host, Console& console,
                         Activity& activity, const std::optional<RankPlace>& place) {
  const Layout layout = check_options(options, ranks);
  // A mistyped address or file name should not cost a download.
  std::ignore = site_spec_of(options);
  check_data_options(options.data, options.fields);
  check_data_options(options.eval_data, options.fields);
  activity.enter("read the model's files");
  const ModelNeeds needs{.weights = options.command != Command::kInspect, .tp = layout.tp};
  JobInputs inputs = make_inputs(options, layout, model_of(options, needs, host));
  if (!options.listen.empty()) return inputs;
  // Nor should a job that cannot run cost the preparation of its data.
  const auto check_job = [&] {
    const Job job = resolve_job(inputs);
    if (!place) return;
    check_job_fits(job, inputs.options, *place);
    check_division(job);
  };
  check_job();
  // The summary of a training run says so.
  if (const auto warning = warn_of_missing_weights(options, inputs.model);
      warning && (options.command == Command::kEval || options.command == Command::kAudit))
    inputs.warnings.push_back(*warning);

  activity.enter("prepare the data");
  const auto on_progress = [&](const fs::path& file, int64_t done, int64_t total) {
    activity.tick();
    console.status(fmt::format("Preparing {}: {}%", file.filename().string(),
                               100 * done / std::max<int64_t>(1, total)));
  };
  read_data(inputs, {.sequence_length = inputs.options.seq_len,
                     .vocabulary = inputs.model.architecture->vocab_size,
                     .tokenizer = {options.model, inputs.model.assets, host.libraries()},
                     .cache = default_cache(),
                     .on_progress = on_progress,
                     .fields = options.fields,
                     .append_eos = options.append_eos,
                     .libraries = host.libraries(),
                     .reads_images = inputs.model.architecture->sees_images});
  for (const std::optional<Dataset>& data : {inputs.data, inputs.held_out}) {
    if (data && data->first_with_images() && !inputs.images.load)
      inputs.images = host.open_images(options.model, inputs.model.assets);
  }
  console.status("");
  check_job();
  return inputs;
}

std::optional<std::string> warn_of_missing_tokenizer(const std::string& name,
                                                     const ModelSource& model,
                                                     const ModelTokenizer& tokenizer) {
  if (!tokenizer.reads_bytes() || model.architecture->vocab_size == kByteValues)
    return std::nullopt;
  return fmt::format(
      "--model {} has a vocabulary of {} but no tokenizer, so text is read as bytes, which a "
      "pretrained "
      "model does not expect; put its tokenizer.json and tokenizer_config.json in its folder, or "
      "for a "
      "model on the hub, run once with a connection to it",
      name, counted(model.architecture->vocab_size, "token"));
}

std::optional<std::string> warn_of_missing_weights(const Options& options,
                                                   const ModelSource& model) {
  if (model.has_weights()) return std::nullopt;
  return fmt::format("--model {} has no weights, so they are drawn from --seed", options.model);
}

}  // namespace farspan
