#include "frontends/cli/audit.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "audit/attacks.h"
#include "base/json.h"
#include "base/text.h"
#include "frontends/cli/devices.h"
#include "frontends/cli/inputs.h"
#include "ops/kernels.h"

namespace farspan {
namespace {

// These are attacked beside the user's own split. The time grows with the depth.
constexpr std::array<int64_t, 4> kUsualDepths{1, 2, 4, 8};
constexpr size_t kExamples = 3;

// Tensors of ids, one for each sample.
struct Recovered {
  Tensors by_lookup;
  Tensors by_search;
};

class Audit {
 public:
  Audit(const JobInputs& inputs, const Dataset& data, Console& console)
      : options_(inputs.options),
        model_(inputs.model),
        console_(console),
        compute_(at::dtype(compute_dtype(options_)).device(open_device(options_, 0))),
        encoding_(parse_wire(options_.activation_wire), /*holds_tokens=*/true) {
    Kernels::on(compute_.device()).check_wire(encoding_.wire);
    int64_t with_images = 0;
    for (int64_t index = 0; index < data.size() && std::ssize(samples_) < options_.samples;
         ++index) {
      const Sample sample = data.sample(index);
      with_images += sample.images ? 1 : 0;
      if (sample.images || sample.inputs.empty()) continue;
      samples_.push_back(at::tensor(sample.inputs).to(at::kLong).slice(0, 0, options_.max_tokens));
      tokens_ += samples_.back().numel();
    }
    if (samples_.empty())
      throw InputError(
          "there is nothing to attack: an audit takes --samples {} of those without images",
          options_.samples);
    if (with_images > 0)
      console.warn(fmt::format("images are not attacked, so {} with some are left out",
                               counted(with_images, "sample")));
    const Shape shape = tensor_shapes(*model_.architecture).at(model_.architecture->embedding);
    embedding_ = at::empty(shape, at::kFloat);
    model_.read(model_.architecture->embedding, Region::whole(shape), options_.seed,
                embedding_.flatten());
  }

  const Tensors& samples() const { return samples_; }
  int64_t tokens() const { return tokens_; }

  Recovered attack(int64_t depth) const {
    console_.status(fmt::format("After {}: making the table", counted(depth, "layer")));
    FrontLayers front(model_, depth, options_.seed, compute_);
    const Attacker attacker(front, embedding_, encoding_);
    Recovered recovered;
    int64_t done = 0;
    for (const at::Tensor& ids : samples_) {
      const at::Tensor seen = as_received(front.run(ids.unsqueeze(0))[0], encoding_);
      recovered.by_lookup.push_back(attacker.look_up(seen));
      recovered.by_search.push_back(attacker.search(seen, [&] {
        console_.status(fmt::format("After {}: searching, {}%", counted(depth, "layer"),
                                    100 * ++done / tokens_));
      }));
    }
    return recovered;
  }

  double percent_right(const Tensors& guesses) const {
    return 100 * at::cat(guesses).eq(at::cat(samples_)).sum().item<double>() / tokens_;
  }

 private:
  const Options& options_;
  const ModelSource& model_;
  Console& console_;
  at::TensorOptions compute_;
  Encoding encoding_;
  Tensors samples_;
  int64_t tokens_ = 0;
  at::Tensor embedding_;
};

// On one line.
std::string quoted_text(const at::Tensor& ids, const Tokenizer& tokenizer) {
  const auto* first = ids.const_data_ptr<int64_t>();
  return json_quote(
      printable(tokenizer.decode({first, first + ids.numel()}, /*keep_special=*/true)));
}

}  // namespace

void run_audit(const Options& options, Host& host) {
  if (options.threads > 0) at::set_num_threads(static_cast<int>(options.threads));
  Console console;
  Activity unwatched;
  const JobInputs inputs = prepare_inputs(options, 1, host, console, unwatched);
  if (!inputs.data) return;
  const std::vector<int64_t> own =
      options.edge_layers.empty() ? std::vector<int64_t>{1, 1} : options.edge_layers;
  const Architecture& model = *inputs.model.architecture;
  place_layers(model, Layout(), {}, SiteSplit{SiteRole::kEdge, own});
  std::vector<int64_t> depths{own[0]};
  std::ranges::copy_if(kUsualDepths, std::back_inserter(depths), [&](int64_t depth) {
    return depth != own[0] && depth + own[1] < model.num_layers;
  });
  for (const std::string& warning : inputs.warnings) console.warn(warning);
  expect_many_attention_shapes();

  const Audit audit(inputs, *inputs.data, console);
  console.say(fmt::format(
      "Attacking {} of {}, with only the starting model and their {} "
      "activations.\n\n{:<16}{:>14}{:>22}",
      counted(audit.tokens(), "token"), counted(std::ssize(audit.samples()), "sample"),
      wire_name(inputs.order.wire), "--edge-layers", "lookup table", "left-to-right search"));
  Recovered examples;
  for (const int64_t depth : depths) {
    const Recovered recovered = audit.attack(depth);
    console.say(fmt::format(
        "{:<16}{:>13.1f}%{:>21.1f}%",
        fmt::format("{},{}{}", depth, own[1], depth == own[0] ? " (yours)" : ""),
        audit.percent_right(recovered.by_lookup), audit.percent_right(recovered.by_search)));
    if (depth == own[0]) examples = recovered;
  }
  const ModelTokenizer tokenizer(options.model, inputs.model.assets, host.libraries());
  for (size_t i = 0; i < std::min(kExamples, audit.samples().size()); ++i) {
    console.say(fmt::format("\nyour text  {}\nlookup     {}\nsearch     {}",
                            quoted_text(audit.samples()[i], tokenizer.get()),
                            quoted_text(examples.by_lookup[i], tokenizer.get()),
                            quoted_text(examples.by_search[i], tokenizer.get())));
  }
  console.say(
      "\nThese shares are lower bounds: a better attack may recover more, and the cloud also gets "
      "gradients.");
}

}  // namespace farspan
