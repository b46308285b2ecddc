//! OAUTHBEARER's settings: how a listener validates tokens, and where a client gets them.

use std::path::PathBuf;
use std::time::Duration;

use super::jaas::Jaas;
use super::message::quoted;
use super::refusals::{LOGIN_CLASS, RETRIEVER_CLASS, VALIDATOR_CLASS, check_client_class};
use super::secret::Secret;
use super::table::{self, Setting};
use super::tls::{Fault, Lookup, TlsSettings};
use super::value::{Value, list_items};

pub const JWKS_URL: &str = "sasl.oauthbearer.jwks.endpoint.url";
pub const TOKEN_URL: &str = "sasl.oauthbearer.token.endpoint.url";
const AUDIENCE: &str = "sasl.oauthbearer.expected.audience";
const ISSUER: &str = "sasl.oauthbearer.expected.issuer";
const JAAS: &str = "sasl.jaas.config";

/// Where keys or tokens come from.
#[derive(Clone, Debug)]
pub enum Location {
    File(PathBuf),
    Http(HttpEndpoint),
}

#[derive(Clone, Debug)]
pub struct HttpEndpoint {
    /// It may have a password in it.
    pub url: Secret,
    /// For `https`. As in Kafka, it is from the options of the JAAS entry, and not from the listener's settings.
    pub tls: Option<Box<TlsSettings>>,
}

/// What a listener asks of a token.
#[derive(Clone, Debug)]
pub struct TokenValidation {
    pub jwks: Location,
    pub refresh: Duration,
    /// The pause after a failed fetch, which doubles up to the second.
    pub backoff: Duration,
    pub max_backoff: Duration,
    /// A token must have one of them. Empty if any will do.
    pub audiences: Vec<String>,
    pub issuer: Option<String>,
    pub clock_skew: Duration,
    pub subject_claim: String,
}

/// How a client gets a token, and what it sends with it.
#[derive(Clone, Debug)]
pub struct TokenLogin {
    pub source: TokenSource,
    pub extensions: Vec<(String, Secret)>,
}

#[derive(Clone, Debug)]
pub enum TokenSource {
    File(PathBuf),
    ClientCredentials(ClientCredentials),
}

#[derive(Clone, Debug)]
pub struct ClientCredentials {
    pub endpoint: HttpEndpoint,
    pub id: String,
    pub secret: Secret,
    pub scope: Option<String>,
    /// Whether those three are URL-encoded in the request.
    pub is_urlencoded: bool,
    pub timeout: Duration,
}

impl Location {
    fn read(setting: &'static str, url: &str, jaas: Option<&Jaas>) -> Result<Self, Fault> {
        let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
        let tls = match scheme.to_ascii_lowercase().as_str() {
            "file" => {
                let path = rest.strip_prefix("//localhost").or(rest.strip_prefix("//")).unwrap_or(rest);
                return Ok(Self::File(path.into()));
            }
            "http" => None,
            "https" => Some(Box::new(tls_options(jaas)?)),
            _ => return Err((setting, "must start with https://, http:// or file:".into())),
        };
        Ok(Self::Http(HttpEndpoint { url: Secret::new(url.trim()), tls }))
    }
}

fn tls_options(jaas: Option<&Jaas>) -> Result<TlsSettings, Fault> {
    TlsSettings::read(&mut |name| Some(jaas?.option(name)?.to_owned()))
        .map_err(|(name, _)| (JAAS, format!("has an option {name} that cannot be used")))
}

fn non_blank(get: Lookup, name: &'static str) -> Option<String> {
    get(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The value of a setting that has a default in the table.
fn value(get: Lookup, name: &'static str) -> Result<Value, Fault> {
    let setting = table::for_broker(name);
    match setting.zip(non_blank(get, name)) {
        Some((setting, text)) => setting.kind.parse(&text).map_err(|problem| (name, problem)),
        None => Ok(setting.and_then(Setting::default_value).expect("the table has a default")),
    }
}

impl TokenValidation {
    pub(super) fn read(get: Lookup, jaas: Option<&Jaas>) -> Result<Self, Fault> {
        // It can only name Kafka's own classes, which do what spool does.
        get(VALIDATOR_CLASS);
        let Some(url) = non_blank(get, JWKS_URL) else {
            let problem = "must say where the keys are that sign OAUTHBEARER's tokens; without them Kafka \
                           takes unsigned tokens from anyone, which spool never does";
            return Err((JWKS_URL, problem.into()));
        };
        let audiences: Vec<_> = list_items(&get(AUDIENCE).unwrap_or_default()).map(Into::into).collect();
        if !value(get, "sasl.oauthbearer.allow.unverified.audience")?.bool() && audiences.is_empty() {
            let problem = "must be set, or a token that was issued for any other service would log in";
            return Err((AUDIENCE, problem.into()));
        }
        let issuer = non_blank(get, ISSUER);
        if !value(get, "sasl.oauthbearer.allow.unverified.issuer")?.bool() && issuer.is_none() {
            let problem = "must be set, or a token of any other issuer with the same keys would log in";
            return Err((ISSUER, problem.into()));
        }
        let mut millis = |name| value(get, name).map(|ms| Duration::from_millis(ms.int()));
        Ok(Self {
            jwks: Location::read(JWKS_URL, &url, jaas)?,
            refresh: millis("sasl.oauthbearer.jwks.endpoint.refresh.ms")?,
            backoff: millis("sasl.oauthbearer.jwks.endpoint.retry.backoff.ms")?,
            max_backoff: millis("sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms")?,
            audiences,
            issuer,
            clock_skew: Duration::from_secs(value(get, "sasl.oauthbearer.clock.skew.seconds")?.int()),
            subject_claim: value(get, "sasl.oauthbearer.sub.claim.name")?.text().to_owned(),
        })
    }
}

impl TokenLogin {
    pub(super) fn read(take: Lookup, jaas: Option<&Jaas>) -> Result<Self, Fault> {
        for name in [LOGIN_CLASS, RETRIEVER_CLASS, VALIDATOR_CLASS] {
            check_client_class(name, take(name))?;
        }
        for name in ["sasl.oauthbearer.assertion.file", "sasl.oauthbearer.assertion.private.key.file"] {
            if non_blank(take, name).is_some() {
                let problem = "cannot be honoured: spool gets a token by a client's secret, or from a file";
                return Err((name, problem.into()));
            }
        }
        let Some(url) = non_blank(take, TOKEN_URL) else {
            let problem = "is unset; set it to the identity provider's token endpoint, or to file:PATH of a \
                           token, since spool makes no unsigned ones";
            return Err((TOKEN_URL, problem.into()));
        };
        let source = match Location::read(TOKEN_URL, &url, jaas)? {
            Location::File(path) => TokenSource::File(path),
            Location::Http(endpoint) => {
                TokenSource::ClientCredentials(ClientCredentials::read(endpoint, take, jaas)?)
            }
        };
        Ok(Self { source, extensions: jaas.map_or(Ok(Vec::new()), extensions)? })
    }
}

/// The options `extension_NAME`.
fn extensions(jaas: &Jaas) -> Result<Vec<(String, Secret)>, Fault> {
    let given = jaas.options.iter().filter_map(|(key, value)| Some((key.strip_prefix("extension_")?, value)));
    let check = |(name, value): (&str, &Secret)| {
        if name == "auth" || !is_extension(name, value.reveal()) {
            let problem = format!(
                "has the extension {}; a name has only letters and is not auth, and a value is printable ASCII",
                quoted(name)
            );
            return Err((JAAS, problem));
        }
        Ok((name.to_owned(), value.clone()))
    };
    given.map(check).collect()
}

/// Whether RFC 7628 allows this pair in a client's message.
pub fn is_extension(name: &str, value: &str) -> bool {
    !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_alphabetic())
        && value.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\t' | b'\r' | b'\n'))
}

impl ClientCredentials {
    fn read(endpoint: HttpEndpoint, take: Lookup, jaas: Option<&Jaas>) -> Result<Self, Fault> {
        let mut either = |name, option| {
            let found = non_blank(take, name).or_else(|| Some(jaas?.option(option)?.trim().to_owned()));
            let missing = || (name, format!("is unset, and so is the option {option} of {JAAS}; set one"));
            found.filter(|text| !text.is_empty()).ok_or_else(missing)
        };
        let id = either("sasl.oauthbearer.client.credentials.client.id", "clientId")?;
        let secret = either("sasl.oauthbearer.client.credentials.client.secret", "clientSecret")?;
        let scope = either("sasl.oauthbearer.scope", "scope").ok();
        let is_urlencoded = value(take, "sasl.oauthbearer.header.urlencode")?.bool();
        let connect_ms: u64 = value(take, "sasl.login.connect.timeout.ms")?.int();
        let read_ms: u64 = value(take, "sasl.login.read.timeout.ms")?.int();
        let timeout = Duration::from_millis(connect_ms + read_ms);
        Ok(Self { endpoint, id, secret: Secret::new(secret), scope, is_urlencoded, timeout })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::refusals::SERVER_CLASS;
    use crate::config::{ClientLogin, ClientSecurity, Mechanism, Settings, load};

    const PACKAGE: &str = "org.apache.kafka.common.security.oauthbearer";
    const LISTENER: [&str; 6] = [
        "listeners=SASL_PLAINTEXT://127.0.0.1:0",
        "security.inter.broker.protocol=SASL_PLAINTEXT",
        "sasl.enabled.mechanisms=OAUTHBEARER",
        "sasl.oauthbearer.jwks.endpoint.url=file:///keys.json",
        "listener.name.sasl_plaintext.sasl.oauthbearer.expected.audience=a, b",
        "listener.name.sasl_plaintext.oauthbearer.sasl.oauthbearer.expected.issuer=me",
    ];

    fn broker(more: &[&str]) -> Result<(Settings, Vec<String>), String> {
        let overrides: Vec<_> = LISTENER.iter().chain(more).map(|one| one.to_string()).collect();
        load(None, &overrides).map_err(|error| error.to_string())
    }

    fn client(properties: &[&str]) -> Result<TokenLogin, String> {
        let all = ["security.protocol=SASL_PLAINTEXT", "sasl.mechanism=OAUTHBEARER"].iter().chain(properties);
        let find = |name: &str| all.clone().find_map(|one| one.strip_prefix(name)?.strip_prefix('='));
        match ClientSecurity::read(|name| find(name).map(Into::into))?.login {
            Some(ClientLogin::Token(login)) => Ok(*login),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_listener_takes_kafkas_settings_under_every_prefix() {
        for package in [PACKAGE.to_owned(), format!("{PACKAGE}.secured")] {
            let class = format!(
                "listener.name.SASL_PLAINTEXT.oauthbearer.{SERVER_CLASS}={package}.OAuthBearerValidatorCallbackHandler"
            );
            let (settings, warnings) = broker(&[&class, "sasl.server.max.receive.size=70000"]).unwrap();
            assert_eq!(warnings, [""; 0]);
            let offer = &settings.security.listeners[0].offers[0];
            let tokens = offer.tokens.as_ref().unwrap();
            assert_eq!((offer.mechanism, offer.max_frame_bytes), (Mechanism::OAuthBearer, 70_000));
            assert_eq!(
                (&tokens.audiences[..], tokens.issuer.as_deref()),
                (&["a".into(), "b".into()][..], Some("me"))
            );
            assert_eq!((tokens.clock_skew.as_secs(), tokens.refresh.as_secs()), (30, 3600));
            assert!(matches!(&tokens.jwks, Location::File(path) if path.to_str() == Some("/keys.json")));
        }
    }

    #[test]
    fn a_listener_that_would_check_less_than_was_asked_stops_the_start() {
        let class = |setting: &str, class: &str| {
            format!("listener.name.sasl_plaintext.oauthbearer.{setting}={class}")
        };
        let cluster = "controller.quorum.voters=1@127.0.0.1:1,2@127.0.0.1:2 process.roles=broker node.id=3 \
                       controller.listener.names=C listener.security.protocol.map=C:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT";
        let unsecured = format!("{PACKAGE}.internals.unsecured.OAuthBearerUnsecuredValidatorCallbackHandler");
        let strimzi = "io.strimzi.kafka.oauth.server.JaasServerOauthValidatorCallbackHandler";
        let secured = "listener.security.protocol.map=C:SASL_PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT";
        for (settings, cause) in [
            (format!("{JWKS_URL}="), "unsigned tokens"),
            (format!("{JWKS_URL}=/keys.json"), "file:"),
            (format!("listener.name.sasl_plaintext.{AUDIENCE}="), "any other service"),
            (class(ISSUER, ""), "any other issuer"),
            (class(SERVER_CLASS, "com.example.Validator"), "no plug-ins"),
            (class(SERVER_CLASS, &unsecured), "no plug-ins"),
            (class(SERVER_CLASS, strimzi), JWKS_URL),
            (class(VALIDATOR_CLASS, &format!("{PACKAGE}.ClientJwtValidator")), "no plug-ins"),
            (class(LOGIN_CLASS, "com.example.Login"), "no plug-ins"),
            ("sasl.login.class=com.example.Login".into(), "no plug-ins"),
            ("sasl.client.callback.handler.class=com.example.Vault".into(), "no plug-ins"),
            (cluster.into(), "nodes log in to each other there"),
            (format!("{cluster} {TOKEN_URL}=file:t {secured}"), "takes no OAUTHBEARER"),
        ] {
            let error = broker(&Vec::from_iter(settings.split_whitespace())).expect_err(&settings);
            assert!(error.contains(cause), "{settings}: {error}");
        }
        let (settings, _) =
            broker(&[&class(ISSUER, ""), "sasl.oauthbearer.allow.unverified.issuer=true"]).unwrap();
        assert_eq!(settings.security.listeners[0].offers[0].tokens.as_ref().unwrap().issuer, None);
    }

    #[test]
    fn a_clients_properties_win_over_its_jaas_options() {
        let login = client(&[
            "sasl.oauthbearer.token.endpoint.url=https://example.com/token",
            "sasl.jaas.config=OAuthBearerLoginModule required clientId=a clientSecret=b scope=c extension_pool=d;",
            "sasl.oauthbearer.client.credentials.client.id=z",
            &format!("{LOGIN_CLASS}={PACKAGE}.OAuthBearerLoginCallbackHandler"),
        ])
        .unwrap();
        let TokenSource::ClientCredentials(own) = &login.source else { panic!("{login:?}") };
        assert_eq!((&*own.id, own.secret.reveal(), own.scope.as_deref()), ("z", "b", Some("c")));
        assert_eq!(login.extensions, [("pool".into(), Secret::new("d"))]);
    }

    #[test]
    fn a_client_is_told_what_it_lacks() {
        let url = "sasl.oauthbearer.token.endpoint.url=http://example.com/token";
        let strimzi = "io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler";
        let reserved = "sasl.jaas.config=OAuthBearerLoginModule required extension_auth=a;";
        for (properties, cause) in [
            (&[][..], "no unsigned ones"),
            (&[url], "clientId"),
            (&[url, "sasl.oauthbearer.assertion.file=a"], "client's secret"),
            (&[url, &format!("{RETRIEVER_CLASS}={PACKAGE}.JwtBearerJwtRetriever")], "cannot be honoured"),
            (&[&format!("{LOGIN_CLASS}={strimzi}")], TOKEN_URL),
            (&[&format!("{TOKEN_URL}=file:t"), reserved], "extension"),
        ] {
            let error = client(properties).unwrap_err();
            assert!(error.contains(cause), "{properties:?}: {error}");
        }
    }
}
