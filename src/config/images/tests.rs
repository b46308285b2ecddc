//! Variables in, settings and messages out.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::Variables;
use crate::config::host::FakeHost;
use crate::config::{ClientAuth, Settings, StoreSource, load_all};

fn read(lines: &[&str]) -> (Vec<String>, Vec<String>) {
    let mut warnings = Vec::new();
    let pairs = lines.iter().map(|line| line.split_once('=').unwrap()).map(|(k, v)| (k.into(), v.into()));
    let variables = Variables::parse(pairs.collect(), &mut warnings).unwrap();
    (variables.settings().iter().map(|entry| format!("{}={}", entry.key, entry.value)).collect(), warnings)
}

fn load(file: &str, variables: &[&str], files: &[(&str, &str)]) -> Result<(Settings, Vec<String>), String> {
    load_all(Some(("f", file.as_bytes())), &FakeHost { variables, files }, &[])
        .map_err(|error| error.to_string())
}

/// Each mechanism of each listener, with its users, and last who the node is at the controller.
fn users(settings: &Settings) -> Vec<String> {
    let mut lines = Vec::new();
    for listener in settings.security.listeners.iter().chain([&settings.security.controller]) {
        for offer in &listener.offers {
            let users: Vec<_> =
                offer.users.iter().map(|(name, secret)| format!("{name}/{}", secret.reveal())).collect();
            lines
                .push(format!("{} {} {}", listener.name, offer.mechanism, users.join(" ")).trim().to_owned());
        }
    }
    lines
}

#[test]
fn names_and_values_read_as_in_the_images() {
    for (variable, entry) in [
        ("KAFKA_ABC_DEF=1", "abc.def=1"),
        ("KAFKA_ABC__DEF= a=b ", "abc_def=a=b"),
        ("KAFKA_ABC___DEF=", "abc-def="),
        ("KAFKA_KAFKA_METRICS_X=a\\nb", "kafka.metrics.x=a\nb"),
        (
            "KAFKA_LISTENER_NAME_SASL__SSL_SCRAM___SHA___256_SASL_JAAS_CONFIG=a \\\n   b\nc\n",
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config=a b\nc",
        ),
        ("KAFKA_PORT=9092", "port=9092"),
        ("KAFKA_SASL_KERBEROS_SERVICE_NAME=k", "sasl.kerberos.service.name=k"),
        ("CLUSTER_ID=x", "spool.cluster.id=x"),
        ("KAFKA_CFG_NODE_ID=1", "node.id=1"),
        ("KAFKA_CFG_LISTENER_NAME_SASL_SSL_SSL_CLIENT_AUTH=x", "listener.name.sasl_ssl.ssl.client.auth=x"),
    ] {
        assert_eq!(read(&[variable]), (vec![entry.to_owned()], vec![]));
    }
    assert_eq!(load("node.id=1", &["KAFKA_CFG_NODE_ID=2"], &[]).unwrap().0.node_id, 2);
    assert_eq!(load("", &["KAFKA_CFG_BROKER_ID=2", "KAFKA_BROKER_ID=3"], &[]).unwrap().0.node_id, 3);
}

#[test]
fn the_variables_of_other_programs_pass_in_silence() {
    let foreign = "PATH=/bin KAFKA=1 MY_KAFKA_PORT=1 CLUSTER_ID= KAFKA_OPTS=-Xa KAFKA_HEAP_OPTS=-Xmx1g \
        KAFKA_JMX_OPTS=x KAFKA_LOG4J_OPTS=x KAFKA_LIBS=/l KAFKA_VERSION=4 KAFKA_HOME=/k KAFKA_SERVICE_HOST=10.0.0.1 \
        KAFKA_SERVICE_PORT=9092 KAFKA_SERVICE_PORT_CLIENT=9092 KAFKA_PORT=tcp://10.0.0.1:9092 \
        KAFKA_PORT_9092_TCP=tcp://10.0.0.1:9092 KAFKA_PORT_9092_TCP_PORT=9092 KAFKA_0_PORT_53_UDP_ADDR=10.0.0.1 \
        KAFKA_ADVERTISED_PORT=tcp://10.0.0.2:9092 KAFKA_UI_SERVICE_HOST=10.0.0.3 KAFKA_TLS_SERVICE_HOST=10.0.0.4";
    assert_eq!(read(&foreign.split_whitespace().collect::<Vec<_>>()), (vec![], vec![]));
}

#[test]
fn a_variable_without_effect_gets_a_warning() {
    for (variable, remedy) in [
        ("KAFKA_CLUSTER_ID=x", "KAFKA_CFG_"),
        ("KAFKA_BROKER_PASSWORD=x", "KAFKA_CFG_"),
        ("KAFKA_LISTENER_NAME_SASL_SSL_PLAIN_SASL_JAAS_CONFIG=x", "write __ for an underscore"),
        ("KAFKA_JMX_PORT=9101", "spool.metrics.listener"),
        ("KAFKA_LOG4J_LOGGERS=kafka=INFO", "spool.log."),
        ("KAFKA_SSL_KEYSTORE_FILENAME=k.jks", "no listener"),
        ("KAFKA_TLS_CLIENT_AUTH=none", "no listener has TLS"),
    ] {
        let warnings = load("", &[variable], &[]).unwrap().1;
        assert!(warnings.len() == 1 && warnings[0].contains(remedy), "{warnings:?}");
    }
}

#[test]
fn a_broker_that_was_given_users_or_asked_for_certificates_does_not_start_open() {
    let controller = "process.roles=controller\nlisteners=C://127.0.0.1:1\ncontroller.listener.names=C";
    for variable in ["KAFKA_CLIENT_PASSWORDS=p", "KAFKA_CLIENT_USERS=u", "KAFKA_TLS_CLIENT_AUTH=required"] {
        for file in ["", "listeners=PLAINTEXT://127.0.0.1:1"] {
            assert!(load(file, &[variable], &[]).unwrap_err().contains("all would get in"), "{variable}");
        }
        assert!(load(controller, &[variable], &[]).unwrap().1[0].contains("no listener has"));
    }
}

#[test]
fn listeners_follow_what_is_advertised_unless_they_are_set() {
    let advertised = "KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://[::1]:29092";
    let bound = |file, lines: &[&str]| {
        let listener = load(file, lines, &[]).unwrap().0.listeners.remove(0);
        format!("{}:{}", listener.host, listener.port)
    };
    assert_eq!(bound("", &[advertised]), ":29092");
    assert_eq!(bound("listeners=PLAINTEXT://127.0.0.2:1", &[advertised]), "127.0.0.2:1");
    assert_eq!(bound("", &[advertised, "KAFKA_PORT=7"]), "127.0.0.1:7");
    assert_eq!(bound("advertised.listeners=PLAINTEXT://a:1", &[]), "127.0.0.1:9092");
    let error = load("", &["KAFKA_ADVERTISED_LISTENERS=a:1"], &[]).unwrap_err();
    assert!(error.starts_with("KAFKA_ADVERTISED_LISTENERS: advertised.listeners has"), "{error}");
}

#[test]
fn what_cannot_be_honoured_is_blamed_on_its_variable() {
    let file = "listeners=SASL_SSL://127.0.0.1:1\nssl.keystore.location=k\nssl.truststore.location=t\n\
                sasl.enabled.mechanisms=PLAIN";
    for (variables, cause) in [
        ("KAFKA_NODE_ID=one", "integer"),
        ("KAFKA_NODE_ID=", "integer"),
        ("KAFKA_LOG_DIRS=C:\\users", "backslash"),
        ("CLUSTER_ID=a\\nb", "one line"),
        ("KAFKA_CFG_SASL_ENABLED_MECHANISMS=GSSAPI", "GSSAPI"),
        ("KAFKA_CFG_AUTHORIZER_CLASS_NAME=io.example.Opa", "plug-ins"),
        ("KAFKA_CFG_AUTHORISER_CLASS_NAME=x", "authorizer.class.name"),
        ("KAFKA_LISTENER_NAME_SASL_SSL_SSL_CLIENT_AUTH=required", "__"),
        ("KAFKA_LISTENER_NAME_SSL_CLIENT_AUTH=required", "listener.name.NAME.ssl.client.auth"),
        ("KAFKA_SSL_CLIENT_AUTHENTICATION=REQUIRED", "write ssl.client.auth"),
        ("KAFKA_SSL_REQUIRE_CLIENT_AUTH=true", "write ssl.client.auth"),
        ("KAFKA_AUTHORIZER_CLASS=kafka.security.authorizer.AclAuthorizer", "write authorizer.class.name"),
        ("KAFKA_TLS_OUTSIDE_CLIENT_AUTH=required", "no such listener"),
        ("KAFKA_TLS_CLIENTAUTH=required", "KAFKA_TLS_CLIENT_AUTH"),
        ("KAFKA_TLS_TYPE=BCFKS", "JKS or PEM"),
        ("KAFKA_CLIENT_USERS=a", "KAFKA_CLIENT_PASSWORDS"),
        ("KAFKA_CLIENT_PASSWORDS=hunter2 KAFKA_CLIENT_USERS=a,b", "1 passwords for the 2 names"),
        ("KAFKA_CLIENT_PASSWORDS=${hunter2}", "nothing has replaced"),
        ("KAFKA_CLIENT_PASSWORDS=a${env:hunter2}b", "nothing has replaced"),
        ("KAFKA_SASL_JAAS_CONFIG=PlainLoginModule\trequired\tuser_a=\"\";", "empty password in user_a"),
        ("KAFKA_OPTS=-Djava.security.auth.login.config=/empty", "empty password in password"),
        ("KAFKA_CLIENT_PASSWORDS_FILE=/absent", "cannot read"),
        ("KAFKA_NODE_ID_COMMAND=hostname", "no commands"),
        ("KAFKA_SSL_KEY_CREDENTIALS=hunter2", "/etc/kafka/secrets"),
        ("KAFKA_OPTS=-Dcom.sun.net.ssl.checkRevocation=true", "revoked"),
        ("KAFKA_OPTS=-Djava.security.auth.login.config=/absent", "cannot be read"),
        ("KAFKA_OPTS=-Djava.security.auth.login.config=/ldap", "module that spool lacks"),
        ("KAFKA_OPTS=-Djava.security.auth.login.config=/broken", "line 2"),
        ("KAFKA_OPTS=-Djava.security.auth.login.config=/unset", "no such property"),
    ] {
        let files = [
            ("/ldap", "KafkaServer { com.example.LdapLoginModule required; };"),
            ("/empty", "KafkaServer { PlainLoginModule required username=a password=\"\"; };"),
            ("/broken", "KafkaServer {\nPlainLoginModule user_a=hunter2; };"),
            ("/unset", "KafkaServer { PlainLoginModule required user_a=\"${env:hunter2}\"; };"),
        ];
        let error = load(file, &variables.split(' ').collect::<Vec<_>>(), &files).unwrap_err();
        let name = variables.split('=').next().unwrap();
        assert!(error.starts_with(&format!("{name}: ")) && error.contains(cause), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
    let forbidden = load("", &["KAFKA_CFG_NODE_ID=1", "ALLOW_PLAINTEXT_LISTENER=no"], &[]);
    assert!(forbidden.unwrap_err().contains("forbids PLAINTEXT"));
    let latin =
        |name: &str| Variables::parse(vec![(name.into(), OsString::from_vec(vec![0xe9]))], &mut Vec::new());
    assert!(latin("KAFKA_LOG_DIRS").is_err() && latin("KAFKA_HOME").is_ok());
}

#[test]
fn a_mounted_settings_file_is_not_passed_over() {
    for (variable, path) in [
        ("KAFKA_NODE_ID=1", "/mnt/shared/config/server.properties"),
        ("KAFKA_CFG_NODE_ID=1", "/mnt/shared/config/server.properties"),
        ("KAFKA_CFG_NODE_ID=1", "/bitnami/kafka/config/server.properties"),
        ("KAFKA_KRAFT_CLUSTER_ID=1", "/opt/bitnami/kafka/config/server.properties"),
    ] {
        let files = [(path, "node.id=1")];
        assert!(load("", &[variable], &files).unwrap_err().contains(&format!("spool serve {path}")));
        assert!(load("node.id=1", &[variable], &files).is_ok() && load("", &[], &files).is_ok());
    }
}

const SECURED: &str = "listeners=OUT://127.0.0.1:1,IN://127.0.0.1:2,C://127.0.0.1:3\ninter.broker.listener.name=IN\n\
    listener.security.protocol.map=OUT:SASL_PLAINTEXT,IN:SASL_PLAINTEXT,C:SASL_PLAINTEXT\n\
    controller.listener.names=C\nsasl.mechanism.controller.protocol=PLAIN\n";

#[test]
fn each_of_bitnamis_users_gets_in_where_it_does_there() {
    let variables = [
        "KAFKA_CFG_SASL_ENABLED_MECHANISMS=PLAIN,SCRAM-SHA-512",
        "KAFKA_CLIENT_USERS=a;b",
        "KAFKA_CLIENT_PASSWORDS_FILE=/run/secrets/p",
        "KAFKA_INTER_BROKER_PASSWORD=3",
        "KAFKA_CONTROLLER_PASSWORD=4,5",
    ];
    let (settings, warnings) = load(SECURED, &variables, &[("/run/secrets/p", "1,2\n")]).unwrap();
    let expected = [
        "OUT PLAIN a/1 b/2",
        "OUT SCRAM-SHA-512 a/1 b/2",
        "IN PLAIN a/1 b/2 user/3",
        "IN SCRAM-SHA-512 a/1 b/2 user/3",
        "C PLAIN controller_user/4,5",
    ];
    assert_eq!((users(&settings), warnings), (expected.map(String::from).into(), vec![]));

    let jaas = "KafkaServer { PlainLoginModule required username=n password=6; };";
    let files = [("/bitnami/kafka/config/kafka_jaas.conf", jaas), ("/run/secrets/p", "1,2")];
    let mounted = load(SECURED, &variables, &files).unwrap().0;
    assert_eq!(
        users(&mounted),
        ["OUT PLAIN", "OUT SCRAM-SHA-512 a/1 b/2", "IN PLAIN n/6", "IN SCRAM-SHA-512 a/1 b/2", "C PLAIN n/6"]
    );
    for (given, missing) in [(4, "KAFKA_CONTROLLER_PASSWORD"), (3, "KAFKA_INTER_BROKER_PASSWORD")] {
        let error = load(SECURED, &variables[..given], &[("/run/secrets/p", "1,2")]).unwrap_err();
        assert!(error.contains(&format!("or set {missing}")), "{error}");
    }
}

#[test]
fn a_jaas_file_has_a_section_for_a_listener_and_one_for_the_rest() {
    let jaas = "\u{feff}// users\r\nKafkaServer {\r\n ScramLoginModule required;\r\n\
        PlainLoginModule required username=\"n\" password=\"${own}\" user_a=\"1\" /* user_gone=\"0\" */;\r\n\
        PlainLoginModule optional user_a=\"late\" user_b=\"2\"; };\r\n\
        out.KafkaServer { PlainLoginModule required user_c=\"3\"; };\r\n\
        Client { org.apache.zookeeper.server.auth.DigestLoginModule required password=\"${other}\"; };";
    let file = format!(
        "{SECURED}sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256\nsasl.mechanism.inter.broker.protocol=SCRAM-SHA-256\n\
         listener.name.c.sasl.enabled.mechanisms=PLAIN\n\
         listener.name.out.sasl.jaas.config=PlainLoginModule required user_idle=0;\n\
         listener.name.c.plain.sasl.jaas.config=PlainLoginModule required username=c password=4;"
    );
    let variables = ["KAFKA_OPTS=-Xmx1g \"-Djava.security.auth.login.config==file:/j\" -Down=5"];
    let (settings, warnings) = load(&file, &variables, &[("/j", jaas)]).unwrap();
    let expected =
        ["OUT PLAIN c/3", "OUT SCRAM-SHA-256", "IN PLAIN a/1 b/2", "IN SCRAM-SHA-256 n/5", "C PLAIN c/4"];
    assert_eq!(users(&settings), expected);
    assert!(warnings.len() == 1 && warnings[0].contains("out.sasl.jaas.config is ignored"), "{warnings:?}");
    assert_eq!(load("", &variables, &[]).unwrap().1, [""; 0]);
}

#[test]
fn bitnamis_listeners_with_tls_ask_for_a_certificate_unless_told_otherwise() {
    let files =
        ["keystore", "truststore"].map(|store| format!("/bitnami/kafka/config/certs/kafka.{store}.jks"));
    let client_auth = |more: &str| {
        let variables = ["KAFKA_CFG_LISTENERS=SSL://127.0.0.1:1", more];
        load("", &variables, &[(&files[0], ""), (&files[1], "")]).unwrap().0.security.listeners[0].client_auth
    };
    assert_eq!(client_auth(""), ClientAuth::Required);
    for none in
        ["KAFKA_TLS_CLIENT_AUTH=none", "KAFKA_TLS_SSL_CLIENT_AUTH=none", "KAFKA_CFG_SSL_CLIENT_AUTH=none"]
    {
        assert_eq!(client_auth(none), ClientAuth::None);
    }
}

/// As Bitnami's Helm chart has it.
#[test]
fn beside_bitnamis_mounted_file_the_variables_only_store_users() {
    let file = "listeners=OUT://127.0.0.1:1,SSL://127.0.0.1:2\nlistener.security.protocol.map=OUT:SASL_SSL\n\
        ssl.keystore.location=k\nsasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256\nnode.id=4\n\
        listener.name.out.plain.sasl.jaas.config=PlainLoginModule required user_b=2;\n\
        listener.name.out.scram-sha-256.sasl.jaas.config=ScramLoginModule required;";
    let start = |more| {
        let variables = ["KAFKA_CLIENT_USERS=a", "KAFKA_CLIENT_PASSWORDS=1", "KAFKA_CFG_NODE_ID=4", more];
        load(file, &variables, &[("/opt/bitnami/kafka/config/server.properties", file)])
    };
    let settings = start("KAFKA_KRAFT_BOOTSTRAP_SCRAM_USERS=true").unwrap().0;
    assert_eq!(users(&settings), ["OUT PLAIN b/2", "OUT SCRAM-SHA-256 a/1"]);
    assert_eq!(settings.security.listeners[1].client_auth, ClientAuth::None);
    for idle in [
        "KAFKA_CFG_LISTENERS=SASL_PLAINTEXT://:1",
        "KAFKA_CFG_ALLOW_EVERYONE_IF_NO_ACL_FOUND=true",
        "KAFKA_TLS_CLIENT_AUTH=required",
    ] {
        let (name, error) = (idle.split('=').next().unwrap(), start(idle).unwrap_err());
        assert!(error.starts_with(&format!("{name}: Bitnami's image passes over")), "{error}");
    }
}

#[test]
fn a_file_among_the_secrets_wins_where_it_does_in_the_image() {
    let files = [("/etc/kafka/secrets/narrow", ""), ("/etc/kafka/secrets/creds", "right\n")];
    for (name, truststore, password) in
        [("SSL", "/etc/kafka/secrets/narrow", "right"), ("OUT", "/wide", "stale")]
    {
        let variables = format!(
            "KAFKA_ADVERTISED_LISTENERS={name}://h:1 KAFKA_LISTENER_SECURITY_PROTOCOL_MAP=OUT:SSL \
             KAFKA_SSL_CLIENT_AUTH=required KAFKA_SSL_KEYSTORE_LOCATION=k KAFKA_SSL_KEY_PASSWORD=stale \
             KAFKA_SSL_KEY_CREDENTIALS=creds KAFKA_SSL_TRUSTSTORE_LOCATION=/wide KAFKA_SSL_TRUSTSTORE_FILENAME=narrow"
        );
        let settings = load("", &variables.split(' ').collect::<Vec<_>>(), &files).unwrap().0;
        let tls = settings.security.listeners[0].tls.as_ref().unwrap();
        assert!(matches!(&tls.truststore, Some(StoreSource::File(path)) if path == truststore), "{tls:?}");
        assert_eq!(tls.key_password.as_ref().unwrap().reveal(), password);
    }
}

#[test]
fn the_name_of_the_listener_for_brokers_does_not_undo_their_protocol() {
    let start = |protocol| load("inter.broker.listener.name=PLAINTEXT", &[protocol], &[]);
    assert!(start("KAFKA_SECURITY_INTER_BROKER_PROTOCOL=PLAINTEXT").is_ok());
    assert!(start("KAFKA_SECURITY_INTER_BROKER_PROTOCOL=SSL").unwrap_err().contains("only one of the two"));
}

#[test]
fn kafkas_own_check_of_passwords_is_taken_and_javas_limits_on_tls_are_named() {
    let file = "listeners=SASL_SSL://127.0.0.1:1\nssl.keystore.location=k\nsasl.enabled.mechanisms=PLAIN\n\
        listener.name.sasl_ssl.plain.sasl.server.callback.handler.class=\
        org.apache.kafka.common.security.plain.internals.PlainServerCallbackHandler";
    let warnings = load(file, &["KAFKA_OPTS=-Djdk.tls.namedGroups=secp384r1"], &[]).unwrap().1;
    assert!(warnings.len() == 1 && warnings[0].contains("jdk.tls.namedGroups is ignored"), "{warnings:?}");
}
