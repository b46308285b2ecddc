//! Makes keys with openssl and keytool in a broker's folder, and connects with them by one of spool's commands.

use std::net::TcpListener;
use std::process::Command;

use super::*;

/// `root NAME [FLAG...]` makes an authority. `issue NAME AUTHORITY EXTENSIONS [FLAG...]` signs a certificate for
/// localhost, which is of version 1 if there are no extensions. Both leave NAME.key, NAME.crt, and the two in NAME.pem.
/// `$expired` is the flags for a certificate that has expired.
const FUNCTIONS: &str = r#"
set -euo pipefail
kind='ec -pkeyopt ec_paramgen_curve:P-256'
subject=
san=subjectAltName=DNS:localhost,IP:127.0.0.1
has_flag() { [[ $(openssl $1 -help 2>&1) == *$2* ]]; }
# OpenSSL 3.4 and later refuse an end before the start.
has_flag x509 -not_after && expired='-not_before 20200101000000Z -not_after 20200102000000Z' || expired='-days -1'
# From OpenSSL 3.2 on, `x509 -req` makes version 3.
has_flag req -x509v1 && version_1='req -x509 -x509v1 -config /dev/null' || version_1='x509 -req'
root() {
    openssl req -x509 -newkey $kind -nodes -keyout $1.key -out $1.crt -subj "${subject:-/CN=$1}" -days 2 "${@:2}"
    cat $1.key $1.crt >$1.pem
}
issue() {
    [[ -f $1.key ]] || openssl req -newkey $kind -nodes -keyout $1.key -subj /CN=unused -out /dev/null
    openssl req -new -key $1.key -out $1.csr -subj "${subject:-/OU=$1/CN=localhost}" -utf8 -multivalue-rdn
    tr ' ' '\n' <<<"$3" >$1.ext
    [[ $3 ]] && sign="x509 -req -extfile $1.ext" || sign=$version_1
    openssl $sign -in $1.csr -CA $2.crt -CAkey $2.key -days 2 -out $1.crt "${@:4}"
    [[ $3 || $(openssl x509 -in $1.crt -text) == *'Version: 1'* ]]
    cat $1.key $1.crt >$1.pem
}
keytool() { command keytool -J-XX:TieredStopAtLevel=1 -J-XX:+UseSerialGC -noprompt "$@"; }
export LC_ALL=C.UTF-8
"#;

/// A listener that requires certificates, in a folder where `script` has run after `root ca`.
pub fn with_files(script: &str) -> Setup {
    let setup = Setup::new(&[
        "listeners=SSL://localhost:0",
        "security.inter.broker.protocol=SSL",
        "ssl.client.auth=required",
        "ssl.truststore.location=ca.crt",
        "spool.cores=1",
    ]);
    run(&setup, &format!("root ca\n{script}"));
    setup
}

pub fn run(setup: &Setup, script: &str) {
    let mut bash = Command::new("bash");
    let output =
        bash.arg("-c").arg(FUNCTIONS.to_owned() + script).current_dir(setup.home()).output().unwrap();
    assert!(
        output.status.success(),
        "{script}\n{}{}",
        output.stdout.escape_ascii(),
        output.stderr.escape_ascii()
    );
}

/// `settings` are separated by spaces, and lack the `ssl.` in front.
pub fn with_ssl(setup: &Setup, settings: &str) -> Setup {
    settings.split_whitespace().fold(setup.clone(), |setup, setting| setup.set(&format!("ssl.{setting}")))
}

fn list_topics(setup: &Setup, address: &str, settings: &str) -> Result<(), String> {
    let lines = ["truststore.location=ca.crt"].into_iter().chain(settings.split_whitespace());
    let lines: String = lines.map(|setting| format!("ssl.{setting} \n")).collect();
    std::fs::write(setup.home().join("client.properties"), format!("security.protocol=SSL\n{lines}"))
        .unwrap();
    let mut command = spool_command();
    command.args(["topics", "list", "--command-config", "client.properties", "--bootstrap-server", address]);
    let output = command.current_dir(setup.home()).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    if output.status.success() && !errors.contains("no effect") { Ok(()) } else { Err(errors.into()) }
}

pub fn dial(broker: &Broker, settings: &str) -> Result<(), String> {
    dial_as(broker, "localhost", settings)
}

/// `host` is the name of loopback that the broker's certificate must have.
pub fn dial_as(broker: &Broker, host: &str, settings: &str) -> Result<(), String> {
    list_topics(&broker.setup, &format!("{host}:{}", broker.address().port()), settings)
}

/// The same files serve a broker and its client.
#[track_caller]
pub fn assert_works_at_both_ends(setup: &Setup, settings: &str) {
    let broker = with_ssl(setup, settings).try_start().unwrap_or_else(|log| panic!("{settings}: {log}"));
    assert_eq!(dial(&broker, settings), Ok(()), "{settings}: {}", broker.stderr());
    broker.stop();
}

/// Neither a broker nor a client starts, and both say why.
#[track_caller]
pub fn assert_stops_both_ends(setup: &Setup, settings: &str, cause: &str) {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let of_command = list_topics(setup, &silent.local_addr().unwrap().to_string(), settings).unwrap_err();
    for message in [with_ssl(setup, settings).refusal(), of_command] {
        assert!(message.contains(cause) && !message.contains("s3cret"), "{settings}: {message}");
    }
}
