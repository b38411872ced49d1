#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>

#include "adapt.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text_reader.h"
#include "data/fields.h"
#include "frontends/cli/host.h"
#include "frontends/cli/options.h"
#include "hosted.h"
#include "library.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace farspan {
namespace {

namespace py = pybind11;

// Makes `function` call a Python function. It is called, copied and destroyed without the GIL.
template <typename Result, typename... Arguments>
void adapt(std::function<Result(Arguments...)>& function, const py::object& callable) {
  function = [held = hold(callable)](Arguments... arguments) {
    return in_python<InputError>([&] { return (*held)(arguments...).template cast<Result>(); });
  };
}

Tokenizer adapt_tokenizer(const py::object& loaded) {
  Tokenizer tokenizer{.before = loaded.attr("before").cast<Ids>(),
                      .after = loaded.attr("after").cast<Ids>(),
                      .end_of_text = loaded.attr("end_of_text").cast<std::optional<int32_t>>(),
                      .has_template = loaded.attr("has_template").cast<bool>()};
  adapt(tokenizer.encode, loaded.attr("encode"));
  adapt(tokenizer.encode_continuations, loaded.attr("encode_continuations"));
  adapt(tokenizer.locate, loaded.attr("locate"));
  adapt(tokenizer.decode, loaded.attr("decode"));
  adapt(tokenizer.render_prompt, loaded.attr("render_prompt"));
  adapt(tokenizer.end_of_turn, loaded.attr("end_of_turn"));
  std::function<std::tuple<std::string, std::vector<TextSpan>, Texts, Texts>(const std::string&)>
      render;
  adapt(render, loaded.attr("render_chat"));
  tokenizer.render_chat = [render](const std::string& row) {
    auto [text, supervised, notes, images] = render(row);
    return RenderedChat{std::move(text), std::move(supervised), std::move(notes),
                        std::move(images)};
  };
  tokenizer.add_images = [held = hold(loaded)](const ImageChat& chat, const Ids& ids,
                                               const Ids& labels) {
    const auto [all_ids, all_labels, paths, tokens] = in_python<InputError>([&] {
      return held
          ->attr("add_images")(chat.text, as_bytes(chat.images), py::bytes(chat.folder.string()),
                               py::bytes(chat.cache.string()), ids, labels)
          .cast<std::tuple<Ids, Ids, Texts, int64_t>>();
    });
    return RowTokens{all_ids, all_labels, SampleImages::of_files(chat.text, paths, tokens)};
  };
  return tokenizer;
}

FileText adapt_table(const py::object& opened) {
  FileText table{.warning = opened.attr("warning").cast<std::optional<std::string>>()};
  adapt(table.next, opened.attr("next"));
  adapt(table.bytes_read, opened.attr("bytes_read"));
  return table;
}

// What the readers of tables ask of the engine.
void bind_table_support(py::module_& module) {
  py::class_<FieldNames>(module, "FieldNames")
      .def("fit",
           [](const FieldNames& self, const Texts& names) { return !self.forms_of(names).empty(); })
      .def("describe_missing", &FieldNames::describe_missing)
      .def("is_field", [](const FieldNames& self,
                          std::string_view name) { return self.field_of(name).has_value(); })
      .def("is_images", [](const FieldNames& self,
                           std::string_view name) { return self.field_of(name) == Field::kImages; })
      .def_static("is_unnamed", [](std::string_view name) { return normalized_name(name).empty(); })
      .def("matters", &FieldNames::matters);
  py::class_<TextReader>(module, "LineReader")
      .def_readonly_static("row_byte_limit", &kRowByteLimit)
      .def("bytes_read", &TextReader::bytes_read)
      .def("next_line", [](TextReader& self) {
        try {
          return self.next_line(kRowByteLimit);
        } catch (const InputError& error) {
          // The message passes through Python, and names a file whose name need not be UTF-8.
          throw py::value_error(to_valid_utf8(error.what()));
        }
      });
}

// The functions of the module farspan._host.
class PythonHost final : public Host {
 public:
  explicit PythonHost(py::handle module) : module_(module) {}

  int launch(int ranks, int restarts) override {
    return in_python<Error>([&] { return module_.attr("launch")(ranks, restarts).cast<int>(); });
  }

  bool has_nccl() override {
    return in_python<Error>([&] { return module_.attr("has_nccl")().cast<bool>(); });
  }

  std::string identify_gpu(c10::Device device) override {
    return in_python<Error>([&] {
      return module_.attr("identify_gpu")(static_cast<int>(device.index())).cast<std::string>();
    });
  }

  int run_doctor() override {
    return in_python<Error>([&] { return module_.attr("run_doctor")().cast<int>(); });
  }

  c10::intrusive_ptr<c10d::Backend> make_backend(const BackendOptions& options) override {
    return in_python<TransferError>([&] {
      const size_t size = options.world_ranks.size();
      const py::object backend =
          options.nccl_device
              ? module_.attr("make_nccl")(options.store, options.rank, size, options.interface.name,
                                          options.timeout.count(),
                                          static_cast<int>(options.nccl_device->index()))
              : module_.attr("make_gloo")(options.store, options.rank, size,
                                          options.interface.address, options.timeout.count());
      return c10::intrusive_ptr<c10d::Backend>::reclaim_copy(backend.cast<c10d::Backend*>());
    });
  }

  fs::path fetch_model(const ModelName& model, const std::vector<std::string>& patterns) override {
    return in_python<InputError>([&] {
      return module_.attr("fetch_model")(py::bytes(model.name), py::bytes(model.revision), patterns)
          .cast<std::string>();
    });
  }

  Libraries libraries() override {
    Libraries libraries{.open_parquet = table_reader("open_parquet"),
                        .open_arrow = table_reader("open_arrow")};
    libraries.load_tokenizer = [this](const std::string& name, const Assets& model) {
      return in_python<InputError>([&] {
        return adapt_tokenizer(
            module_.attr("load_tokenizer")(to_valid_utf8(name), as_bytes(model)));
      });
    };
    libraries.adopt_template = [this](const std::string& name, const Assets& model,
                                      const std::string& source_name, const Assets& source) {
      auto [files, vocabulary, added] = in_python<InputError>([&] {
        return module_
            .attr("adopt_template")(to_valid_utf8(name), as_bytes(model),
                                    to_valid_utf8(source_name), as_bytes(source))
            .cast<std::tuple<Assets, int64_t, Texts>>();
      });
      return AdoptedTemplate{std::move(files), vocabulary, std::move(added)};
    };
    libraries.open_csv = [this](const fs::path& file, const FieldNames& names) {
      return in_python<InputError>([&] {
        return adapt_table(module_.attr("open_csv")(py::bytes(file.string()), FieldNames(names),
                                                    std::make_unique<TextReader>(file)));
      });
    };
    const py::gil_scoped_acquire gil;
    adapt(libraries.fetch_dataset, module_.attr("fetch_dataset"));
    return libraries;
  }

  ModelLibrary model_library() override {
    return [this](const std::string& config, const std::string& file, const TensorShapes& stored) {
      return in_python<InputError>([&] {
        return adapt_model(
            module_.attr("read_model")(py::bytes(config), to_valid_utf8(file), stored));
      });
    };
  }

  ImageLoader open_images(const std::string& name, const Assets& model) override {
    return in_python<InputError>([&] {
      return adapt_image_loader(module_.attr("open_images")(to_valid_utf8(name), as_bytes(model)));
    });
  }

  MetricsSink open_tensorboard(const fs::path& folder, int64_t first_step) override {
    return in_python<Error>([&]() -> MetricsSink {
      const py::object board =
          module_.attr("open_tensorboard")(py::bytes(folder.string()), first_step);
      if (board.is_none()) return {};
      return [held = hold(board)](int64_t step, const MetricFields& fields) {
        in_python<Error>([&] { (*held)(step, fields); });
      };
    });
  }

 private:
  Libraries::OpenTable table_reader(const char* function) const {
    return [this, function](const fs::path& file, const FieldNames& names) {
      return in_python<InputError>([&] {
        return adapt_table(module_.attr(function)(py::bytes(file.string()), FieldNames(names)));
      });
    };
  }

  py::handle module_;
};

}  // namespace
}  // namespace farspan

PYBIND11_MODULE(_core, module) {
  farspan::bind_library(module);
  farspan::bind_table_support(module);
  farspan::bind_hosted_support(module);
  module.def("option_table", [] {
    pybind11::list rows;
    for (const farspan::Option& option : farspan::option_table()) {
      pybind11::list commands;
      for (auto command = static_cast<int>(farspan::Command::kTrain);
           command <= static_cast<int>(farspan::Command::kPlan); ++command) {
        if (option.is_for(static_cast<farspan::Command>(command)))
          commands.append(farspan::command_name(static_cast<farspan::Command>(command)));
      }
      rows.append(pybind11::make_tuple(option.name, option.value, option.section, option.help,
                                       option.is_switch() ? "" : option.show({}), commands,
                                       option.is_sent_to_cloud(), option.is_sent_to_sites(),
                                       option.scope == farspan::Scope::kMathematics));
    }
    return rows;
  });
  module.def("run_command", [](const std::vector<std::string>& arguments, pybind11::handle host) {
    farspan::PythonHost adapter(host);
    const pybind11::gil_scoped_release no_gil;
    return farspan::run_command(arguments, adapter);
  });
}
