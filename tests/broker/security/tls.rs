//! TLS and mutual TLS, with keys that change while the broker runs.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::protocol::Request;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::*;

struct Authority(CertifiedIssuer<'static, KeyPair>);

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = named(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A key and its certificate, as PEM.
    fn issue(&self, name: &str) -> String {
        let key = KeyPair::generate().unwrap();
        key.serialize_pem() + &named(name).signed_by(&key, &self.0).unwrap().pem()
    }
}

/// A [`Client`] that only numbers and decodes the frames, and the session that carries them.
struct Secure(Client, StreamOwned<ClientConnection, TcpStream>);

impl Secure {
    fn connect(broker: &Broker, trusted: &Authority, own: Option<&str>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(trusted.0.der().clone()).unwrap();
        let builder =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let config = match own.map(str::as_bytes) {
            None => builder.with_no_client_auth(),
            Some(pem) => {
                let chain = vec![CertificateDer::from_pem_slice(pem).unwrap()];
                builder.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(pem).unwrap()).unwrap()
            }
        };
        let session = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
        let client = broker.client();
        let stream = StreamOwned::new(session, client.stream.try_clone().unwrap());
        Self(client, stream)
    }

    fn receive<R: Request>(&mut self, version: i16) -> io::Result<R::Response> {
        let mut size = [0; 4];
        self.1.read_exact(&mut size)?;
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        self.1.read_exact(&mut frame)?;
        Ok(self.0.decode::<R>(Bytes::from(frame), version))
    }

    fn call<R: Request>(&mut self, request: &R, version: i16) -> io::Result<R::Response> {
        self.1.write_all(&self.0.frame(request, version))?;
        self.receive::<R>(version)
    }

    fn is_served(&mut self) -> bool {
        let outcome = self.call(&metadata_request(&[], false), METADATA);
        outcome.inspect_err(|error| assert!(!timed_out(error))).is_ok()
    }

    fn create(&mut self, name: &str) -> (i16, Topic) {
        let result = self.call(&create_request([new_topic(name, 1, &[])]), 7).unwrap().topics.remove(0);
        (result.error_code, Topic { name: name.into(), id: result.topic_id })
    }
}

fn with_tls(authority: &Authority, settings: &[&str]) -> Setup {
    let base = [
        "listeners=SSL://127.0.0.1:0",
        "security.inter.broker.protocol=SSL",
        "ssl.keystore.type=PEM",
        "ssl.keystore.location=keys.pem",
        "ssl.truststore.location=trust.pem",
    ];
    let setup = Setup::new(&[&base, settings].concat());
    put(&setup, "keys.pem", authority.issue("broker"));
    put(&setup, "trust.pem", authority.0.pem());
    setup
}

fn put(setup: &Setup, file: &str, contents: impl AsRef<[u8]>) {
    std::fs::write(setup.home().join("draft"), contents).unwrap();
    std::fs::rename(setup.home().join("draft"), setup.home().join(file)).unwrap();
}

#[test]
fn records_of_every_size_pass_both_ways_by_the_copying_path() {
    let authority = Authority::new("ours");
    let broker = with_tls(&authority, &["spool.fetch.path=sendfile"]).start();
    let mut client = Secure::connect(&broker, &authority, None);
    let (_, topic) = client.create("t");
    let exchange = client.1.conn.negotiated_key_exchange_group().unwrap();
    assert_eq!(exchange.name(), rustls::NamedGroup::X25519MLKEM768);
    let sizes = [1, 16_200, 16_384, 65_400, 65_536, 10, 300_000, 1_000_000, 10, 10];
    let sent: Vec<_> = (0..).zip(sizes).map(|(seed, size)| noise(seed, size)).collect();
    let frame =
        |value| client.0.frame(&produce_request(&topic, &[(0, Batch::of([value]).encode())]), PRODUCE);
    let frames: Vec<_> = sent.iter().flat_map(frame).collect();
    client.1.write_all(&frames).unwrap();
    for offset in 0..sent.len() as i64 {
        let reply = client.receive::<ProduceRequest>(PRODUCE).unwrap();
        assert_eq!(reply.responses[0].partition_responses[0].base_offset, offset);
    }
    let mut request = fetch_request(&topic, &[(0, 0)]);
    request.topics[0].partitions[0].partition_max_bytes = 8 << 20;
    assert!(values(records(&partitions(client.call(&request, FETCH).unwrap())[0])) == sent);
    assert_eq!(broker.path_metric("spool_fetch_bytes_total", "sendfile"), 0);

    let mut plain = broker.client();
    plain.send(&metadata_request(&[], false), METADATA);
    broker.expect_log(&["does not speak TLS"]);
}

#[test]
fn a_certificate_names_the_user_and_only_a_trusted_one_gets_in() {
    let (ours, foreign) = (Authority::new("ours"), Authority::new("foreign"));
    let settings = [
        "ssl.client.auth=required",
        "ssl.principal.mapping.rules=RULE:CN=(.*)/$1/L",
        AUTHORIZER,
        "super.users=User:admin",
    ];
    let broker = with_tls(&ours, &settings).start();
    assert!(!Secure::connect(&broker, &ours, None).is_served());
    assert!(!Secure::connect(&broker, &ours, Some(&foreign.issue("Admin"))).is_served());
    assert_eq!(Secure::connect(&broker, &ours, Some(&ours.issue("Alice"))).create("t").0, 29);
    assert_eq!(Secure::connect(&broker, &ours, Some(&ours.issue("Admin"))).create("t").0, 0);
}

#[test]
fn changed_files_apply_to_new_connections_and_broken_ones_to_none() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let broker = with_tls(&old, &["ssl.client.auth=required"]).start();
    let (old_keys, new_keys) = (old.issue("client"), new.issue("client"));
    let mut lasting = Secure::connect(&broker, &old, Some(&old_keys));
    assert!(lasting.is_served());

    put(&broker.setup, "keys.pem", &new.issue("broker")[..300]);
    broker.expect_log(&["keeps its old keys", "keys.pem"]);
    assert!(Secure::connect(&broker, &old, Some(&old_keys)).is_served());

    put(&broker.setup, "keys.pem", new.issue("broker"));
    put(&broker.setup, "trust.pem", new.0.pem());
    wait_until("the new keys are in use", || Secure::connect(&broker, &new, Some(&new_keys)).is_served());
    assert!(!Secure::connect(&broker, &new, Some(&old_keys)).is_served());
    assert!(lasting.is_served());
}

#[test]
fn keys_that_cannot_be_used_stop_the_start_and_say_what_to_do() {
    let authority = Authority::new("ours");
    let (setup, key) = (with_tls(&authority, &[]), KeyPair::generate().unwrap().serialize_pem());
    for (contents, advice) in [
        (&b"\xfe\xed\xfe\xed\0\0\0\x02"[..], "keys.pem is a JKS file that is cut short"),
        (authority.0.pem().as_bytes(), "has no private key"),
        (key.as_bytes(), "has no certificate"),
        ((key.clone() + &authority.0.pem()).as_bytes(), "does not belong to any of its certificates"),
    ] {
        put(&setup, "keys.pem", contents);
        let log = setup.refusal();
        assert!(log.contains(advice) && !log.contains(key.lines().nth(1).unwrap()), "{log}");
    }
}

#[test]
fn an_expired_certificate_does_not_replace_one_in_use() {
    let authority = Authority::new("ours");
    let until = |year| {
        let (key, mut params) = (KeyPair::generate().unwrap(), named("broker"));
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        key.serialize_pem() + &params.signed_by(&key, &authority.0).unwrap().pem()
    };
    let setup = with_tls(&authority, &[]);
    put(&setup, "keys.pem", until(2000));
    let broker = setup.start();
    let expiry = || broker.metric("spool_certificate_expiry_time_seconds");
    broker.expect_log(&["expired at 2000-01-01", "replace the file"]);
    assert_eq!(expiry(), 946_684_800);
    put(&broker.setup, "keys.pem", until(2100));
    wait_until("it is renewed", || expiry() == 4_102_444_800);
    put(&broker.setup, "keys.pem", until(2001));
    broker.expect_log(&["keeps its old keys", "expired at 2001-01-01"]);
    assert!(Secure::connect(&broker, &authority, None).is_served());
}
