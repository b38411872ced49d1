#include "frontends/cli/tools.h"

#include "base/console.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "report/report.h"
#include "sites/link/keys.h"

namespace farspan {
namespace {

void show_fingerprint(Console& console, const fs::path& folder, const std::string& name) {
  console.say(fmt::format("{:<16} {}", name + ".pem", key_fingerprint(folder / (name + ".pem"))));
}

}  // namespace

void run_report(const Invocation& invocation) {
  const std::vector<fs::path> runs(invocation.operands.begin(), invocation.operands.end());
  fs::path page = invocation.options.out;
  if (page.empty())
    page = (fs::is_directory(runs[0]) ? runs[0] : runs[0].parent_path()) / "report.html";
  if (page.extension() != ".html" && page.extension() != ".htm") {
    throw InputError("--out {} must name an .html file", page.string());
  }
  const std::string text = make_report(runs);
  make_folder(fs::absolute(page).parent_path());
  replace_file(fs::absolute(page), text);
  Console().say(fmt::format("The report is in {}", page.string()));
}

void run_keygen(const Invocation& invocation) {
  const std::string& folder = invocation.options.out;
  const SiteKeyChanges& changes = invocation.keys;
  Console console;
  if (changes.added.empty() && changes.withdrawn.empty()) {
    make_keys(folder, changes.days);
    console.say(
        fmt::format("Wrote edge.pem and cloud.pem in {}. Keep the first at the edge, and move "
                    "the second to the cloud.",
                    folder));
    for (const char* site : {"edge", "cloud"}) show_fingerprint(console, folder, site);
    return;
  }
  if (changes.added.empty() && changes.days > 0)
    throw InputError("--days is for new keys; add --sites");
  const std::vector<std::string> trusted = change_site_keys(folder, changes);
  console.say(fmt::format("coordinator.pem in {} now trusts {}.{}", folder,
                          show_list(trusted, "and"),
                          changes.added.empty() ? "" : " Move each new NAME.pem to its site."));
  show_fingerprint(console, folder, "coordinator");
  for (const std::string& site : changes.added) show_fingerprint(console, folder, site);
}

}  // namespace farspan
