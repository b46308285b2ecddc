//! OAUTHBEARER, with tokens and an identity provider of the test's own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use super::programs::*;
use super::*;

const JWKS_URL: &str = "sasl.oauthbearer.jwks.endpoint.url";
const OAUTH_MODULE: &str = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required";

struct Key {
    id: &'static str,
    pair: EcdsaKeyPair,
}

impl Key {
    fn new(id: &'static str) -> Self {
        Self { id, pair: EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap() }
    }

    fn public(&self) -> Value {
        let (x, y) = self.pair.public_key().as_ref()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "kid": self.id, "x": URL_SAFE_NO_PAD.encode(x), "y": URL_SAFE_NO_PAD.encode(y)})
    }

    fn sign(&self, header: Value, changes: Value) -> String {
        let signed = unsigned(header, changes);
        let signature = self.pair.sign(&aws_lc_rs::rand::SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }

    fn token(&self, changes: Value) -> String {
        self.sign(json!({"alg": "ES256", "kid": self.id}), changes)
    }
}

fn now() -> i64 {
    now_ms() / 1000
}

/// The first two parts of alice's token for an hour. A claim that is changed to null is left out.
fn unsigned(header: Value, changes: Value) -> String {
    let mut claims = json!({"sub": "alice", "iss": "us", "aud": "spool", "iat": now(), "exp": now() + 3600});
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".")
}

fn jwks(keys: &[&Key]) -> String {
    json!({"keys": Vec::from_iter(keys.iter().map(|key| key.public()))}).to_string()
}

fn with_tokens(url: &str, settings: &[&str]) -> Setup {
    let own = [
        "sasl.enabled.mechanisms=OAUTHBEARER,PLAIN",
        "spool.authentication.timeout.ms=600000",
        "sasl.oauthbearer.expected.audience=other,spool",
        "sasl.oauthbearer.expected.issuer=us",
        &format!("listener.name.sasl_plaintext.oauthbearer.{JWKS_URL}={url}"),
    ];
    with_users(&[&own, settings].concat())
}

fn with_key_file(keys: &str, settings: &[&str]) -> Setup {
    let setup = with_tokens("file:keys.json", settings);
    std::fs::write(setup.home().join("keys.json"), keys).unwrap();
    setup
}

fn bearer(token: &str) -> SaslAuthenticateRequest {
    let message = format!("n,,\x01auth=Bearer {token}\x01logicalCluster=ours\x01\x01");
    SaslAuthenticateRequest::default().with_auth_bytes(message.into())
}

/// Sends the token, and does not wait for the verdict.
fn offer(client: &mut Client, token: &str) {
    assert_eq!(client.call(&handshake("OAUTHBEARER"), 1).error_code, 0);
    client.send(&bearer(token), 2);
}

/// The session's lifetime, or the refusal.
fn verdict(client: &mut Client) -> Result<i64, String> {
    match client.receive::<SaslAuthenticateRequest>(2) {
        reply if reply.error_code == 0 => Ok(reply.session_lifetime_ms),
        reply => {
            assert_eq!(reply.error_code, 58);
            client.expect_closed("its token is refused");
            Err(reply.error_message.unwrap().to_string())
        }
    }
}

fn show(client: &mut Client, token: &str) -> Result<i64, String> {
    offer(client, token);
    verdict(client)
}

type Handler = Box<dyn FnMut(&str) -> (u16, String) + Send>;

/// An HTTP server that answers one request at a time, and none while its handler is locked.
struct Provider {
    port: u16,
    handler: Arc<Mutex<Handler>>,
    requests: Arc<AtomicUsize>,
}

impl Provider {
    fn start(tls: Option<rustls::ServerConfig>, body: String) -> Self {
        let (listener, tls) = (TcpListener::bind("127.0.0.1:0").unwrap(), tls.map(Arc::new));
        let (port, requests) = (listener.local_addr().unwrap().port(), Arc::<AtomicUsize>::default());
        let handler: Arc<Mutex<Handler>> = Arc::new(Mutex::new(Box::new(move |_| (200, body.clone()))));
        let provider = Self { port, handler, requests };
        let its = Self { port, handler: provider.handler.clone(), requests: provider.requests.clone() };
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let _ = match tls.clone().map(|config| rustls::ServerConnection::new(config).unwrap()) {
                    Some(session) => its.serve(rustls::StreamOwned::new(session, socket)),
                    None => its.serve(socket),
                };
            }
        });
        provider
    }

    fn serve(&self, stream: impl Read + Write) -> std::io::Result<()> {
        let (mut reader, mut request) = (BufReader::new(stream), String::new());
        while reader.read_line(&mut request)? > 2 {}
        let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        reader.by_ref().take(length.unwrap_or(0)).read_to_string(&mut request)?;
        self.requests.fetch_add(1, SeqCst);
        let (status, body) = self.handler.lock().unwrap()(&request);
        write!(reader.get_mut(), "HTTP/1.1 {status} Status\r\nConnection: close\r\n\r\n{body}")
    }

    fn url(&self) -> String {
        format!("http://127.0.0.1:{}/", self.port)
    }

    fn answer(&self, status: u16, body: String) {
        *self.handler.lock().unwrap() = Box::new(move |_| (status, body.clone()));
    }

    fn requests(&self) -> usize {
        self.requests.load(SeqCst)
    }
}

#[test]
fn only_a_sound_token_of_a_known_key_issuer_and_audience_logs_in() {
    let (key, for_encryption, secret) = (Key::new("k"), Key::new("enc"), b"a shared secret");
    let mut unfit = for_encryption.public();
    unfit["use"] = "enc".into();
    let shared = json!({"kty": "oct", "kid": "shared", "k": URL_SAFE_NO_PAD.encode(secret)});
    let keys = json!({"keys": [{"kty": "new"}, unfit, shared, key.public()]});
    let broker = with_key_file(&format!("\u{feff}{keys:#}\r\n"), &["spool.log.level=debug"]).start();
    let with_hmac = |id: &str, secret: &[u8]| {
        let signed = unsigned(json!({"alg": "HS256", "kid": id}), json!({}));
        let hmac = aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, secret);
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(aws_lc_rs::hmac::sign(&hmac, signed.as_bytes())))
    };
    let (sound, stranger) = (key.token(json!({})), Key::new("k"));
    let (header, signature) = (json!({"alg": "ES256", "kid": "k"}), sound.rsplit_once('.').unwrap().1);
    let refused = [
        (unsigned(json!({"alg": "none"}), json!({})) + ".", "not a JWT that is signed"),
        (unsigned(header.clone(), json!({})) + ".", "signature"),
        ("opaque".into(), "not a JWT that is signed"),
        (with_hmac("k", key.pair.public_key().as_ref()), "not a JWT that is signed"),
        (with_hmac("shared", secret), "not a JWT that is signed"),
        (key.sign(json!({"alg": "RS256", "kid": "k"}), json!({})), "signature"),
        (key.sign(json!({"alg": "ES256", "kid": "k", "crit": ["x"], "x": 1}), json!({})), "not a JWT"),
        (format!("{}.{signature}", unsigned(header, json!({"sub": "admin"}))), "signature"),
        (stranger.token(json!({})), "signature"),
        (stranger.sign(json!({"alg": "ES256", "jwk": stranger.public()}), json!({})), "key is not among"),
        (Key::new("unknown").token(json!({})), "key is not among"),
        (for_encryption.token(json!({})), "key is not among"),
        (key.token(json!({"exp": now() - 31})), "expired"),
        (key.token(json!({"exp": null})), "claim exp"),
        (key.token(json!({"exp": "never"})), "claim exp"),
        (key.token(json!({"nbf": now() + 600})), "not valid yet"),
        (key.token(json!({"iat": null})), "claim iat"),
        (key.token(json!({"iss": "them"})), "issuer"),
        (key.token(json!({"iss": null})), "claim iss"),
        (key.token(json!({"aud": ["billing", "mail"]})), "audience"),
        (key.token(json!({"aud": []})), "audience"),
        (key.token(json!({"aud": null})), "claim aud"),
        (key.token(json!({"sub": null})), "names no user"),
        (key.token(json!({"sub": " "})), "names no user"),
    ];
    let mut clients = Vec::from_iter(refused.iter().map(|_| broker.client()));
    clients.iter_mut().zip(&refused).for_each(|(client, (token, _))| offer(client, token));
    for (client, (token, why)) in clients.iter_mut().zip(&refused) {
        let told = verdict(client).expect_err(token);
        assert!(told.contains("invalid_token") && told.contains(why), "{why}: {told}");
    }
    let mut client = broker.client();
    client.call(&handshake("OAUTHBEARER"), 1);
    let as_admin = format!("n,a=admin,\x01auth=Bearer {sound}\x01\x01");
    assert_eq!(client.call(&bearer("").with_auth_bytes(as_admin.into()), 2).error_code, 58);

    for token in [
        sound.clone(),
        key.sign(json!({"alg": "ES256", "typ": "at+jwt"}), json!({})),
        key.token(json!({"aud": ["billing", "spool"], "nbf": now() + 20, "exp": 1e18})),
    ] {
        let mut client = broker.client();
        show(&mut client, &token).unwrap();
        client.ping();
    }
    assert_eq!(broker.metric("spool_authentication_failures_total"), refused.len() as u64 + 1);
    assert!(!broker.stop_for_log().contains(signature));
}

#[test]
fn a_session_is_its_claims_user_and_ends_with_its_token() {
    let key = Key::new("k");
    let settings = [
        AUTHORIZER,
        "super.users=User:admin",
        "sasl.oauthbearer.sub.claim.name=name",
        "sasl.oauthbearer.clock.skew.seconds=600",
        "connections.max.reauth.ms=1800000",
    ];
    let broker = with_key_file(&jwks(&[&key]), &settings).start();
    let token = |name: &str, seconds: i64| key.token(json!({"name": name, "exp": now() + seconds}));
    let (mut admin, mut bob) = (broker.client(), broker.client());
    assert_eq!(show(&mut admin, &token("admin", 3600)), Ok(1_800_000));
    assert!((840_000..=900_000).contains(&show(&mut bob, &token("bob", 900)).unwrap()));
    assert_eq!([admin.try_create("t", 1, &[]).error_code, bob.try_create("u", 1, &[]).error_code], [0, 29]);
    assert!((440_000..=500_000).contains(&show(&mut bob, &token("bob", -100)).unwrap()));
    assert!(show(&mut bob, &token("admin", 3600)).unwrap_err().contains("has logged in as \"bob\""));

    let (mut late, mut renewing) = (broker.client(), broker.client());
    let mut lifetime = i64::MAX;
    // Only on a machine that stalls is the token past its time already, and so under the allowance for skew.
    while lifetime > 2000 {
        let brief = token("admin", 2);
        lifetime = show(&mut late, &brief).unwrap().max(show(&mut renewing, &brief).unwrap());
    }
    std::thread::sleep(std::time::Duration::from_millis(lifetime as u64 + 1));
    late.send(&metadata_request(&[], false), METADATA);
    late.expect_closed("its token has expired");
    show(&mut renewing, &token("admin", 3600)).unwrap();
    renewing.ping();
}

#[test]
fn a_token_may_be_as_large_as_the_setting_says() {
    let key = Key::new("k");
    let large = key.token(json!({"groups": "g".repeat(200_000)}));
    let broker = with_key_file(&jwks(&[&key]), &[]).start();
    let mut client = broker.client();
    (0..2).for_each(|_| assert!(show(&mut client, &large).is_ok()));

    let crowd = Vec::from_iter((0..80).map(|_| {
        let mut client = broker.client();
        client.call(&handshake("OAUTHBEARER"), 1);
        client.offer(&framed(&[0; 512 << 10])[..500 << 10]);
        client
    }));
    broker.expect_log(&["the largest of too many"]);
    assert!(show(&mut broker.client(), &key.token(json!({}))).is_ok());
    drop(crowd);

    let broker = broker.stop().set("sasl.server.max.receive.size=100000").start();
    let (fresh, mut known) = (broker.client(), broker.client());
    show(&mut known, &key.token(json!({}))).unwrap();
    for mut client in [fresh, known] {
        client.call(&handshake("OAUTHBEARER"), 1);
        let frame = client.frame(&bearer(&large), 2);
        client.offer(&frame);
        client.expect_closed("its token is too large");
    }
    broker.expect_log(&["sasl.server.max.receive.size is 100000"]);
}

#[test]
fn a_file_of_keys_is_read_again_and_a_bad_one_changes_nothing() {
    let (old, new) = (Key::new("old"), Key::new("new"));
    let broker = with_key_file(&jwks(&[&old]), &[]).start();
    let is_admitted = |key: &Key| show(&mut broker.client(), &key.token(json!({}))).is_ok();
    let file = broker.setup.home().join("keys.json");
    std::fs::write(&file, "{\"keys\": [").unwrap();
    broker.expect_log(&["keeps its old keys", "not JSON"]);
    assert!(is_admitted(&old));
    std::fs::write(&file, jwks(&[&new])).unwrap();
    wait_until("the old key is withdrawn", || !is_admitted(&old));
    assert!(is_admitted(&new));
}

#[test]
fn an_unknown_key_is_fetched_for_those_who_need_it_while_others_log_in() {
    let (old, new) = (Key::new("old"), Key::new("new"));
    let provider = Provider::start(None, jwks(&[&old]));
    let broker = with_tokens(&provider.url(), &[]).start();
    let mut waiting = Vec::from_iter((0..30).map(|_| broker.client()));
    waiting[..15].iter_mut().for_each(|client| assert!(show(client, &old.token(json!({}))).is_ok()));
    assert_eq!(provider.requests(), 1);

    provider.answer(200, jwks(&[&new]));
    let stalled = provider.handler.lock().unwrap();
    waiting.iter_mut().for_each(|client| offer(client, &new.token(json!({}))));
    wait_until("the broker asks for keys", || provider.requests() > 1);
    let mut other = broker.client();
    (0..2).for_each(|_| assert!(show(&mut other, &old.token(json!({}))).is_ok()));
    log_in(&broker, "alice").ping();
    drop(stalled);
    waiting.iter_mut().for_each(|client| assert!(verdict(client).is_ok()));
    assert!(provider.requests() <= 3, "{}", provider.requests());
    assert!(show(&mut other, &old.token(json!({}))).unwrap_err().contains("key is not among"));
}

#[test]
fn keys_are_refreshed_unasked_and_outlast_a_provider_that_fails() {
    let (old, new) = (Key::new("old"), Key::new("new"));
    let provider = Provider::start(None, jwks(&[&old]));
    let broker = with_tokens(&provider.url(), &["sasl.oauthbearer.jwks.endpoint.refresh.ms=1"]).start();
    let is_admitted = |key: &Key| show(&mut broker.client(), &key.token(json!({}))).is_ok();
    for (status, body, why) in [
        (503, jwks(&[&new]), "answers 503"),
        (200, jwks(&[&new]) + &" ".repeat(1 << 20), "longer than 1 MiB"),
    ] {
        provider.answer(status, body);
        broker.expect_log(&["keeps its old keys", why]);
        assert!(is_admitted(&old));
    }
    assert!(broker.metric("spool_jwks_fetch_failures_total") >= 2);
    provider.answer(200, jwks(&[]));
    wait_until("the key is withdrawn", || !is_admitted(&old));
}

#[test]
fn a_broker_without_keys_says_why_and_does_not_start() {
    let provider = Provider::start(None, String::new());
    let setup = with_tokens(&provider.url(), &["sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms=0"]);
    for (status, body, why) in [
        (404, "", "answers 404"),
        (302, "", "answers 302"),
        (200, "<html>", "not JSON"),
        (200, r#"{"jwks_uri": "http://127.0.0.1/jwks"}"#, "use the jwks_uri"),
        (200, r#"{"keys": []}"#, "no public key"),
    ] {
        provider.answer(status, body.into());
        let log = setup.refusal();
        assert!(log.contains(JWKS_URL) && log.contains(why), "{log}");
    }
    assert!(with_tokens("file:///no/such/keys.json", &[]).refusal().contains("No such file"));

    let mut replies = [(503, String::new()), (200, jwks(&[&Key::new("k")]))].into_iter().cycle();
    *provider.handler.lock().unwrap() = Box::new(move |_| replies.next().unwrap());
    setup.set("sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms=600000").start();
}

#[test]
fn keys_come_by_https_from_a_provider_that_the_jaas_entry_trusts() {
    let (key, own) = (Key::new("k"), rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());
    let private = rustls::pki_types::PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
    let config =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![own.cert.der().clone()], private).unwrap();
    let provider = Provider::start(Some(config), jwks(&[&key]));
    let trusting = |host: &str, authority: String| {
        let options = "ssl.truststore.type=PEM ssl.truststore.location=\"provider.pem\"";
        let jaas =
            format!("listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config={OAUTH_MODULE} {options};");
        let impatient = "sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms=0";
        let setup = with_tokens(&format!("https://{host}:{}/", provider.port), &[&jaas, impatient]);
        std::fs::write(setup.home().join("provider.pem"), authority).unwrap();
        setup
    };
    let other = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    for setup in [trusting("localhost", other.cert.pem()), trusting("127.0.0.1", own.cert.pem())] {
        let log = setup.refusal();
        assert!(log.contains("TLS has failed"), "{log}");
    }
    let broker = trusting("localhost", own.cert.pem()).start();
    assert!(show(&mut broker.client(), &key.token(json!({}))).is_ok());
}

#[test]
fn commands_and_loads_get_tokens_and_renew_them() {
    let key = Key::new("k");
    let broker = with_key_file(&jwks(&[&key]), &[]).start();
    let from_file = "sasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.endpoint.url=file:token";
    let put = |token: String| std::fs::write(broker.setup.home().join("token"), token).unwrap();
    put(format!("\u{feff}{}\r\n", key.token(json!({}))));
    run_command(&broker, from_file, "topics create t").unwrap();
    put(key.token(json!({"exp": 1})));
    assert!(run_command(&broker, from_file, "topics list").unwrap_err().contains("the token has expired"));

    let (provider, lifetime) = (Provider::start(None, String::new()), Arc::new(AtomicUsize::new(3600)));
    let its_lifetime = lifetime.clone();
    *provider.handler.lock().unwrap() = Box::new(move |request| {
        let is_known = request.contains(&format!("Basic {}", STANDARD.encode("app:s3cret%3A%2B")));
        if !is_known || !request.ends_with("grant_type=client_credentials&scope=read%20write") {
            return (401, json!({"error": "invalid_client"}).to_string());
        }
        let token = key.token(json!({"exp": now() + its_lifetime.load(SeqCst) as i64}));
        (200, json!({"access_token": token}).to_string())
    });
    let login = |secret: &str| {
        format!(
            "sasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.endpoint.url={}\nsasl.oauthbearer.header.urlencode=true\n\
             sasl.login.callback.handler.class=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler\n\
             sasl.jaas.config={OAUTH_MODULE} clientId=app clientSecret=\"{secret}\" scope=\"read write\" extension_pool=p;",
            provider.url()
        )
    };
    let refusal = run_command(&broker, &login("s3cret"), "topics list").unwrap_err();
    assert!(refusal.contains("invalid_client") && !refusal.contains("s3cret"), "{refusal}");
    assert_eq!(run_command(&broker, &login("s3cret:+"), "topics list").unwrap(), "t\n");
    run_loads(&broker, &login("s3cret:+"), 1, "");
    assert_eq!(provider.requests(), 4, "each command gets one token");

    lifetime.store(7, SeqCst);
    run_loads(&broker, &login("s3cret:+"), 8, "");
    assert!(provider.requests() >= 8 && broker.metric("spool_reauthentications_total") > 0);
    assert_eq!(broker.metric("spool_sessions_expired_total"), 0);
}

#[test]
fn a_follower_whose_token_is_refused_gets_a_new_one() {
    let provider = Provider::start(None, String::new());
    let sign_with = |key: Key| {
        *provider.handler.lock().unwrap() = Box::new(move |request| match request.starts_with("GET") {
            true => (200, jwks(&[&key])),
            false => (200, json!({"access_token": key.token(json!({"sub": "node"}))}).to_string()),
        })
    };
    sign_with(Key::new("old"));
    let mut cluster = Cluster::new(&[
        "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name=PLAINTEXT",
        "sasl.enabled.mechanisms=OAUTHBEARER,PLAIN",
        "sasl.mechanism.inter.broker.protocol=OAUTHBEARER",
        "sasl.oauthbearer.expected.audience=spool",
        "sasl.oauthbearer.expected.issuer=us",
        "sasl.oauthbearer.jwks.endpoint.refresh.ms=1",
        "replica.lag.time.max.ms=600000",
        &format!("{JWKS_URL}={}", provider.url()),
        &format!("sasl.oauthbearer.token.endpoint.url={}", provider.url()),
        &format!(
            "listener.name.plaintext.oauthbearer.sasl.jaas.config={OAUTH_MODULE} clientId=n clientSecret=s;"
        ),
        &format!("listener.name.plaintext.plain.sasl.jaas.config={PLAIN_MODULE} user_alice=alice-s3cret;"),
    ]);
    cluster.add(1, "broker,controller", &[&cluster.voters(&[1])]);
    cluster.add(2, "broker", &[&cluster.voters(&[1])]);
    cluster.start_nodes(&[1, 2]);

    // The follower's token has an hour left, and its key is withdrawn.
    sign_with(Key::new("new"));
    cluster.node(1).expect_log(&["has read the keys for tokens again"]);
    let mut alice = log_in(cluster.node(1), "alice");
    let replicas = create_topics_request::CreatableReplicaAssignment::default()
        .with_broker_ids(vec![BrokerId(1), BrokerId(2)]);
    let request = create_request([new_topic("t", -1, &[]).with_assignments(vec![replicas])]);
    let topic = Topic { name: "t".into(), id: alice.call(&request, CREATE_TOPICS).topics[0].topic_id };
    cluster.node(1).expect_log(&["is refused at the listener", "key is not among"]);
    alice.produce(&topic, 0, &Batch::of(["replicated"]));
}

#[test]
fn brokers_replicate_with_tokens_that_run_out_and_a_provider_that_fails() {
    let (key, lifetime) = (Arc::new(Key::new("k")), Arc::new(AtomicUsize::new(6)));
    let (provider, its_key, its_lifetime) =
        (Provider::start(None, String::new()), key.clone(), lifetime.clone());
    *provider.handler.lock().unwrap() = Box::new(move |request| {
        let audience = if request.ends_with("scope=brokers") { "spool" } else { "billing" };
        let claims = json!({"sub": "node", "aud": audience, "exp": now() + its_lifetime.load(SeqCst) as i64});
        match (request.starts_with("GET"), its_lifetime.load(SeqCst)) {
            (true, _) => (200, jwks(&[&its_key])),
            (false, 0) => (503, String::new()),
            (false, _) => (200, json!({"access_token": its_key.token(claims)}).to_string()),
        }
    });
    let own = "listener.name.plaintext.oauthbearer";
    let mut cluster = Cluster::new(&[
        "listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name=PLAINTEXT",
        "sasl.enabled.mechanisms=OAUTHBEARER",
        "sasl.oauthbearer.expected.audience=spool",
        "sasl.oauthbearer.expected.issuer=us",
        "sasl.oauthbearer.clock.skew.seconds=0",
        "replica.lag.time.max.ms=600000",
        &format!("{JWKS_URL}={}", provider.url()),
        &format!("sasl.oauthbearer.token.endpoint.url={}", provider.url()),
        &format!("{own}.sasl.jaas.config={OAUTH_MODULE} clientId=node clientSecret=s3cret scope=brokers;"),
        &format!(
            "{own}.sasl.login.callback.handler.class=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler"
        ),
    ]);
    cluster.add(1, "broker,controller", &[&cluster.voters(&[1])]);
    cluster.add(2, "broker", &[&cluster.voters(&[1])]);
    let refusal = cluster.setup(2).clone().set("sasl.oauthbearer.scope=other").refusal();
    assert!(
        refusal.contains("other brokers would refuse this node") && refusal.contains("audience"),
        "{refusal}"
    );
    cluster.start_nodes(&[1, 2]);

    let mut alice = cluster.client(1);
    show(&mut alice, &key.token(json!({}))).unwrap();
    assert_eq!(logins::store(&mut alice, "node", "mine", 4096), 31);
    let replicas = create_topics_request::CreatableReplicaAssignment::default()
        .with_broker_ids(vec![BrokerId(1), BrokerId(2)]);
    let request =
        create_request([new_topic("t", -1, &["min.insync.replicas=2"]).with_assignments(vec![replicas])]);
    let topic = Topic { name: "t".into(), id: alice.call(&request, CREATE_TOPICS).topics[0].topic_id };
    let before = provider.requests();
    wait_until("the follower has had two new tokens", || {
        alice.produce(&topic, 0, &Batch::of(["replicated"]));
        provider.requests() >= before + 2
    });
    lifetime.store(0, SeqCst);
    cluster.node(2).expect_log(&["cannot fetch from broker 1"]);
    lifetime.store(3600, SeqCst);
    alice.produce(&topic, 0, &Batch::of(["replicated again"]));
    let log = cluster.node(2).stderr();
    assert!(!log.contains("s3cret") && !log.contains("is ignored"), "{log}");
}
