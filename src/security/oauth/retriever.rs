//! Gets a client's tokens: from a file at each login, or from a token endpoint once half of the last has run out,
//! or a broker has refused it.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, UNIX_EPOCH};

use arc_swap::ArcSwapOption;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{Message, http};
use crate::config::{ClientCredentials, Secret, TOKEN_URL, TokenLogin, TokenSource};
use crate::protocol::excerpt;
use crate::security::dialer::refused;

const FORM_ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'*');
/// An endpoint that has failed, or whose token is refused, is left alone for this long.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Retriever {
    login: TokenLogin,
    last: ArcSwapOption<Token>,
    /// The last fetch, if it has failed, and when. Locked during a fetch, so that a process's connections share one.
    failure: Mutex<Option<(io::Error, Instant)>>,
}

struct Token {
    text: Secret,
    fetched: Instant,
    lifetime: Duration,
    is_refused: AtomicBool,
}

impl Retriever {
    pub fn new(login: TokenLogin) -> Self {
        Self { login, last: ArcSwapOption::empty(), failure: Mutex::default() }
    }

    /// What to log in with.
    pub fn message(&self) -> io::Result<String> {
        Ok(Message::write(self.token()?.reveal(), &self.login.extensions))
    }

    /// A permanent error is `PermissionDenied`.
    pub fn token(&self) -> io::Result<Secret> {
        let token = match &self.login.source {
            TokenSource::File(path) => http::read_file(path).map_err(refused).and_then(|bytes| {
                checked_token(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim())
            }),
            TokenSource::ClientCredentials(credentials) => self.current(credentials),
        };
        token.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot get a token from {TOKEN_URL}: {error}"))
        })
    }

    /// The provider may have withdrawn the key of the last token, which would then be refused for hours.
    pub fn note_refusal(&self) {
        self.last.load().iter().for_each(|token| token.is_refused.store(true, Relaxed));
    }

    fn needs_replacing(&self) -> bool {
        let last = self.last.load();
        last.as_ref()
            .is_some_and(|token| token.is_refused.load(Relaxed) && token.fetched.elapsed() >= RETRY_PAUSE)
    }

    /// The last token, unless it is older than this share of its life.
    fn last_within(&self, share: f64) -> Option<Secret> {
        let is_young =
            |token: &Arc<Token>| token.fetched.elapsed().as_secs_f64() < token.lifetime.as_secs_f64() * share;
        self.last.load_full().filter(is_young).map(|token| token.text.clone())
    }

    /// While the last token holds, an endpoint that fails does no harm, and a slow one holds up only one login.
    fn current(&self, credentials: &ClientCredentials) -> io::Result<Secret> {
        let mut failure = match (self.failure.try_lock(), self.last_within(1.0)) {
            (Ok(failure), _) => failure,
            (Err(_), Some(token)) => return Ok(token),
            (Err(_), None) => self.failure.lock().expect("a panic ends the process"),
        };
        if let Some(token) = self.last_within(0.5).filter(|_| !self.needs_replacing()) {
            return Ok(token);
        }
        failure.take_if(|(_, at)| at.elapsed() >= RETRY_PAUSE);
        let (error, _) = match &mut *failure {
            Some(recent) => recent,
            none => match fetch(credentials).map(Arc::new) {
                Ok(token) => {
                    self.last.store(Some(token.clone()));
                    return Ok(token.text.clone());
                }
                Err(error) => none.insert((error, Instant::now())),
            },
        };
        self.last_within(1.0).ok_or_else(|| io::Error::new(error.kind(), error.to_string()))
    }
}

/// What RFC 6750 lets a bearer token be.
fn checked_token(token: &str) -> io::Result<Secret> {
    if token.is_empty()
        || !token.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~+/=".contains(&byte))
    {
        return Err(refused("what is there is not one token and nothing else"));
    }
    Ok(Secret::new(token))
}

/// The grant of RFC 6749, section 4.4.
fn fetch(credentials: &ClientCredentials) -> io::Result<Token> {
    let encode = |text: &str| match credentials.is_urlencoded {
        true => utf8_percent_encode(text, FORM_ENCODED).to_string(),
        false => text.to_owned(),
    };
    let basic =
        STANDARD.encode(format!("{}:{}", encode(&credentials.id), encode(credentials.secret.reveal())));
    let scope =
        credentials.scope.as_ref().map(|scope| format!("&scope={}", encode(scope))).unwrap_or_default();
    let request = ureq::http::Request::builder()
        .method("POST")
        .header("Authorization", format!("Basic {basic}"))
        .header("Content-Type", "application/x-www-form-urlencoded");
    let (form, fetched) = (format!("grant_type=client_credentials{scope}"), Instant::now());
    let http::Reply { status, body } = http::call(&credentials.endpoint, request, form, credentials.timeout)?;
    let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
    if !status.is_success() {
        let code =
            reply["error"].as_str().map(|code| format!(", {:?}", excerpt(code, 80))).unwrap_or_default();
        let may_pass = status.is_server_error() || matches!(status.as_u16(), 408 | 429);
        let why = format!("it answers {status}{code}");
        return Err(if may_pass { io::Error::other(why) } else { refused(why) });
    }
    let token = reply["access_token"].as_str().or(reply["id_token"].as_str());
    let token = token.ok_or_else(|| refused("its reply has no access_token"))?;
    let seconds = |value: &Value| Duration::try_from_secs_f64(value.as_f64()?).ok();
    let claimed = || {
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
        seconds(&claims["exp"])?.checked_sub(UNIX_EPOCH.elapsed().ok()?)
    };
    // A broker goes by the claim, and a provider may hand the same token out again with its first `expires_in`.
    let lifetime = claimed().into_iter().chain(seconds(&reply["expires_in"])).min().unwrap_or_default();
    Ok(Token { text: checked_token(token)?, fetched, lifetime, is_refused: false.into() })
}
