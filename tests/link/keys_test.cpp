#include "link/support.h"
#include "sites/link/openssl.h"

namespace farspan {
namespace {

using protocol::own;

template <typename Write>
std::string pem_from(const Write& write) {
  const auto text = own(BIO_new(BIO_s_mem()));
  write(text.get());
  char* data = nullptr;
  const size_t size = BIO_get_mem_data(text.get(), &data);
  return {data, size};
}

// A P-256 key and a certificate, as a user's own authority would issue them.
struct TestIdentity {
  // With no alternative names it is an authority, and with no issuer a root.
  TestIdentity(const char* name, const TestIdentity* issuer, const char* alternatives = nullptr,
               int days = 1) {
    X509* made = certificate.get();
    const TestIdentity& signer = issuer != nullptr ? *issuer : *this;
    X509_set_version(made, X509_VERSION_3);
    X509_NAME_add_entry_by_NID(X509_get_subject_name(made), NID_commonName, MBSTRING_ASC,
                               reinterpret_cast<const unsigned char*>(name), -1, -1, 0);
    X509_set_issuer_name(made, X509_get_subject_name(signer.certificate.get()));
    X509_time_adj_ex(X509_getm_notBefore(made), -9, 0, nullptr);
    X509_time_adj_ex(X509_getm_notAfter(made), days, 0, nullptr);
    X509_set_pubkey(made, key.get());
    const auto extension =
        own(alternatives != nullptr
                ? X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, alternatives)
                : X509V3_EXT_conf_nid(nullptr, nullptr, NID_basic_constraints, "CA:TRUE"));
    X509_add_ext(made, extension.get(), -1);
    X509_sign(made, signer.key.get(), EVP_sha256());
  }

  std::string certificate_pem() const {
    return pem_from([&](BIO* out) { PEM_write_bio_X509(out, certificate.get()); });
  }
  std::string key_pem(const EVP_CIPHER* cipher = nullptr) const {
    std::string password = "password";
    return pem_from([&](BIO* out) {
      PEM_write_bio_PrivateKey(out, key.get(), cipher, nullptr, 0, nullptr, password.data());
    });
  }
  std::string key_and_certificate() const { return key_pem() + certificate_pem(); }

  protocol::Owned<EVP_PKEY> key = own(EVP_EC_gen("P-256"));
  protocol::Owned<X509> certificate = own(X509_new());
};

class Keys : public LinkTest {
 protected:
  // Returns the edge's error, or "(accepted)". After an error, the cloud must still be waiting.
  std::string outcome(const std::string& edge_key, const std::string& cloud_key,
                      const std::string& host = "127.0.0.1") {
    SiteLink::Settings at_cloud = cloud_settings();
    at_cloud.key = write("own-cloud.pem", cloud_key);
    SiteLink cloud(at_cloud);
    auto connected = in_background([&] { cloud.await_peer(); });
    SiteLink::Settings at_edge = edge_settings(cloud.port());
    at_edge.key = write("own-edge.pem", edge_key);
    at_edge.address.host = host;
    SiteLink edge(at_edge);
    const std::string result = refusal_of([&] { edge.await_peer(); });
    if (result != "(accepted)") {
      EXPECT_EQ(connected.wait_for(10ms), std::future_status::timeout);
      do {
        cloud.leave();
      } while (connected.wait_for(10ms) == std::future_status::timeout);
    }
    return result;
  }

  std::string text_of(const std::string& name) const { return read_file(folder_ / name, kAnySize); }

  const TestIdentity root_{"root", nullptr};
  const TestIdentity intermediate_{"branch", &root_};
  const TestIdentity edge_{"edge", &root_, "DNS:edge"};
};

TEST_F(Keys, AreTheOwnersAloneAndNeverReplaced) {
  for (const char* name : {"edge.pem", "cloud.pem"}) {
    EXPECT_EQ(fs::status(folder_ / name).permissions(),
              fs::perms::owner_read | fs::perms::owner_write);
  }
  const std::string before = text_of("cloud.pem");
  EXPECT_THAT(refusal_of([&] { make_keys(folder_); }), HasSubstr("edge.pem exists"));
  fs::remove(folder_ / "edge.pem");
  EXPECT_THAT(refusal_of([&] { make_keys(folder_); }), HasSubstr("cloud.pem exists"));
  EXPECT_FALSE(fs::exists(folder_ / "edge.pem"));
  EXPECT_EQ(text_of("cloud.pem"), before);
}

TEST_F(Keys, ThatOthersCanReadCauseAWarning) {
  fs::permissions(folder_ / "cloud.pem", fs::perms::others_read, fs::perm_options::add);
  const SiteLink cloud(cloud_settings());
  EXPECT_TRUE(logs("chmod 600"));
}

TEST_F(Keys, ThatCannotWorkAreRefusedWithTheCause) {
  const TestIdentity old("old", &root_, "DNS:old", -1);
  const std::pair<std::string, std::string> cases[] = {
      {text_of("cloud.pem"), "cannot be the edge's key"},
      {"", "has no private key"},
      {edge_.key_pem(), "has no certificate;"},
      {edge_.key_and_certificate(), "has no certificate to trust"},
      {edge_.key_and_certificate() + root_.key_and_certificate(), "has two private keys"},
      {edge_.key_and_certificate() + root_.certificate_pem().substr(0, 200), "cut short"},
      {edge_.key_pem() + root_.certificate_pem() + edge_.certificate_pem(),
       "is not its private key's"},
      {edge_.key_pem(EVP_aes_128_cbc()) + edge_.certificate_pem() + root_.certificate_pem(),
       "encrypted private key"},
      {old.key_and_certificate() + root_.certificate_pem(), "has a certificate that expired on"},
      {edge_.key_and_certificate() + old.certificate_pem(), "trusts a certificate that expired on"},
  };
  for (const auto& [text, cause] : cases) {
    const fs::path file = write("key.pem", text);
    EXPECT_THAT(refusal_of([&] { check_key(file, SiteRole::kEdge); }),
                AllOf(HasSubstr("--key " + file.string()), HasSubstr(cause)));
  }
  EXPECT_THAT(refusal_of([&] { check_key(folder_ / "edge.pem", SiteRole::kCloud); }),
              HasSubstr("cannot be the cloud's key"));
}

TEST_F(Keys, OfAnotherPairAreRejectedEitherWay) {
  make_keys(folder_ / "other");
  const std::string other = text_of("other/edge.pem");
  EXPECT_THAT(outcome(other, text_of("cloud.pem")), HasSubstr("certificate is not trusted here"));
  const std::string ours = text_of("edge.pem");
  EXPECT_THAT(outcome(other + ours.substr(ours.rfind("-----BEGIN")), text_of("cloud.pem")),
              HasSubstr("does not trust this site's certificate"));
  EXPECT_TRUE(logs("its certificate is not trusted here"));
}

TEST_F(Keys, FromAnAuthorityMustNameTheCloud) {
  const std::string edge = edge_.key_and_certificate() + root_.certificate_pem();
  const std::string above = intermediate_.certificate_pem() + root_.certificate_pem();
  const TestIdentity by_address("cloud", &intermediate_, "IP:127.0.0.1");
  const TestIdentity by_name("cloud", &intermediate_, "DNS:localhost");
  EXPECT_EQ(outcome(edge, by_address.key_and_certificate() + above), "(accepted)");
  EXPECT_EQ(outcome(edge, by_name.key_and_certificate() + above, "localhost"), "(accepted)");
  EXPECT_THAT(outcome(edge, by_name.key_and_certificate() + above),
              HasSubstr("IP address mismatch"));
  EXPECT_THAT(outcome(edge, by_address.key_and_certificate() + above, "localhost"),
              HasSubstr("hostname mismatch"));
}

TEST_F(Keys, ThatArePinnedNeedNoNameAndAdmitNoSibling) {
  const TestIdentity cloud("cloud", &root_, "DNS:elsewhere");
  const TestIdentity sibling("sibling", &root_, "IP:127.0.0.1");
  const std::string edge = edge_.key_and_certificate() + cloud.certificate_pem();
  EXPECT_EQ(outcome(edge, cloud.key_and_certificate() + edge_.certificate_pem()), "(accepted)");
  EXPECT_THAT(outcome(edge, sibling.key_and_certificate() + edge_.certificate_pem()),
              HasSubstr("not trusted here"));
}

}  // namespace
}  // namespace farspan
