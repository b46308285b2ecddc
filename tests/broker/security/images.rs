//! Settings as they are written for Apache's, Confluent's, Bitnami's and Strimzi's images, and who then gets in.

use std::fs;
use std::process::Command;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;

use super::*;

const SCRAM_MODULE: &str = "org.apache.kafka.common.security.scram.ScramLoginModule required";

/// One node. In its settings `HOST` is a loopback address of its own, and `HOME` its working directory.
struct Node {
    setup: Setup,
    host: String,
}

impl Node {
    fn new() -> Self {
        let address = Cluster::new(&[]).controller_address(1);
        Self {
            setup: Setup::new(&[]).unset("listeners"),
            host: address.split(':').next().unwrap().to_owned(),
        }
    }

    fn fill(&self, text: &str) -> String {
        text.replace("HOST", &self.host).replace("HOME", self.setup.home().to_str().unwrap())
    }

    /// Each line is one.
    fn variables(mut self, lines: &str) -> Self {
        self.setup =
            self.fill(lines).lines().fold(self.setup.clone(), |setup, line| setup.variable(line.trim()));
        self
    }

    fn file(mut self, lines: &str) -> Self {
        self.setup = self.setup.clone().file(self.fill(lines));
        self
    }

    fn put(&self, name: &str, contents: &str) {
        let path = self.setup.home().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    #[track_caller]
    fn run(&self, line: &str) {
        let output = Command::new("sh")
            .args(["-ec", &self.fill(line)])
            .current_dir(self.setup.home())
            .output()
            .unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
    }

    /// Makes `NAME.key`, `NAME.crt` and `NAME.p12`, as a tutorial would. An authority signs itself.
    fn certify(&self, name: &str, authority: &str) {
        let request = format!(
            "openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -keyout {name}.key"
        );
        if name == authority {
            return self.run(&format!("{request} -x509 -out {name}.crt"));
        }
        self.run(&format!(
            "{request} -addext subjectAltName=IP:HOST |
                 openssl x509 -req -copy_extensions copy -CA {authority}.crt -CAkey {authority}.key -out {name}.crt
             cat {name}.key {name}.crt >{name}.pem
             openssl pkcs12 -export -in {name}.pem -name {name} -passout pass:store-s3cret -out {name}.p12"
        ));
    }

    /// The authorities `ca` and `other`, with `broker` and `alice` of the first, and `mallory` of the second.
    fn with_certificates(self) -> Self {
        for (name, authority) in
            [("ca", "ca"), ("other", "other"), ("broker", "ca"), ("alice", "ca"), ("mallory", "other")]
        {
            self.certify(name, authority);
        }
        self
    }

    fn make_keystore(&self, path: &str, key_password: &str) {
        self.run(&format!(
            "keytool -importkeystore -srckeystore broker.p12 -srcstorepass store-s3cret -srcalias broker \
             -destkeystore {path} -deststoretype JKS -deststorepass store-s3cret -destkeypass {key_password}"
        ));
    }

    fn make_truststore(&self, path: &str, kind: &str) {
        self.run(&format!(
            "keytool -importcert -noprompt -file ca.crt -keystore {path} -storetype {kind} -storepass store-s3cret"
        ));
    }

    fn command(&self, port: u16, properties: &str, words: &str) -> Command {
        self.put("client.properties", properties);
        let mut command = spool_command();
        command.args(words.split(' ')).args(["--command-config", "client.properties", "-b"]);
        command.arg(format!("{}:{port}", self.host)).current_dir(self.setup.home());
        command
    }

    /// Whether a client with these properties can list the topics.
    fn admits(&self, port: u16, properties: &str) -> bool {
        self.command(port, properties, "topics list").output().unwrap().status.success()
    }

    fn is_open(&self, port: u16) -> bool {
        let mut client = Client::connect(format!("{}:{port}", self.host).parse().unwrap());
        client.send(&metadata_request(&[], false), METADATA);
        client.read_frame().inspect_err(|error| assert!(!timed_out(error))).is_ok()
    }

    fn cluster_id(&self, port: u16) -> String {
        let mut client = Client::connect(format!("{}:{port}", self.host).parse().unwrap());
        client.call(&metadata_request(&[], false), METADATA).cluster_id.unwrap().to_string()
    }
}

fn login(protocol: &str, mechanism: &str, user: &str, password: &str) -> String {
    let module = if mechanism == "PLAIN" { PLAIN_MODULE } else { SCRAM_MODULE };
    let trust = if protocol == "SASL_SSL" { "ssl.truststore.location=ca.crt\n" } else { "" };
    format!(
        "security.protocol={protocol}\n{trust}sasl.mechanism={mechanism}\n\
         sasl.jaas.config={module} username=\"{user}\" password=\"{password}\";"
    )
}

fn certificate(name: Option<&str>) -> String {
    let own = name.map(|name| format!("ssl.keystore.location={name}.pem")).unwrap_or_default();
    format!("security.protocol=SSL\nssl.truststore.location=ca.crt\n{own}")
}

const APACHE: &str = "CLUSTER_ID=my-cluster
    KAFKA_NODE_ID=1
    KAFKA_PROCESS_ROLES=broker,controller
    KAFKA_LISTENERS=PLAINTEXT://HOST:19092,CONTROLLER://HOST:19093
    KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://HOST:19092
    KAFKA_CONTROLLER_LISTENER_NAMES=CONTROLLER
    KAFKA_LISTENER_SECURITY_PROTOCOL_MAP=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
    KAFKA_CONTROLLER_QUORUM_VOTERS=1@HOST:19093
    KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR=1
    KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS=0";

const CONFLUENT: &str = "CLUSTER_ID=MkU3OEVBNTcwNTJENDM2Qk
    KAFKA_NODE_ID=1
    KAFKA_PROCESS_ROLES=broker,controller
    KAFKA_LISTENERS=PLAINTEXT://HOST:19091,CONTROLLER://HOST:19093,PLAINTEXT_OUT://HOST:19092
    KAFKA_ADVERTISED_LISTENERS=PLAINTEXT://HOST:19091,PLAINTEXT_OUT://HOST:19092
    KAFKA_LISTENER_SECURITY_PROTOCOL_MAP=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,PLAINTEXT_OUT:PLAINTEXT
    KAFKA_INTER_BROKER_LISTENER_NAME=PLAINTEXT
    KAFKA_CONTROLLER_LISTENER_NAMES=CONTROLLER
    KAFKA_CONTROLLER_QUORUM_VOTERS=1@HOST:19093
    KAFKA_CONFLUENT_LICENSE_TOPIC_REPLICATION_FACTOR=1
    KAFKA_JMX_PORT=9101
    KAFKA_LOG_DIRS=HOME/kraft-logs";

const BITNAMI: &str = "KAFKA_KRAFT_CLUSTER_ID=bitnami-cluster
    KAFKA_ENABLE_KRAFT=yes
    KAFKA_CFG_NODE_ID=0
    KAFKA_CFG_PROCESS_ROLES=controller,broker
    KAFKA_CFG_LISTENERS=PLAINTEXT://HOST:19092,CONTROLLER://HOST:19093
    KAFKA_CFG_LISTENER_SECURITY_PROTOCOL_MAP=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
    KAFKA_CFG_CONTROLLER_QUORUM_VOTERS=0@HOST:19093
    KAFKA_CFG_CONTROLLER_LISTENER_NAMES=CONTROLLER";

#[test]
fn open_settings_admit_everybody_to_the_cluster_that_they_name() {
    for (variables, id) in
        [(APACHE, "my-cluster"), (CONFLUENT, "MkU3OEVBNTcwNTJENDM2Qk"), (BITNAMI, "bitnami-cluster")]
    {
        let node = Node::new().variables(variables);
        let broker = node.setup.start();
        assert!(node.admits(19092, ""));
        assert_eq!(node.cluster_id(19092), id);
        let log = broker.stop_for_log();
        assert!(!log.contains("no such setting"), "{log}");
    }
}

#[test]
fn apaches_image_with_a_jaas_file() {
    let node = Node::new().variables(APACHE).variables(
        "KAFKA_LISTENERS=SASL_PLAINTEXT://HOST:19092,CONTROLLER://HOST:19093
        KAFKA_ADVERTISED_LISTENERS=SASL_PLAINTEXT://HOST:19092
        KAFKA_LISTENER_SECURITY_PROTOCOL_MAP=CONTROLLER:SASL_PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT
        KAFKA_INTER_BROKER_LISTENER_NAME=SASL_PLAINTEXT
        KAFKA_SASL_ENABLED_MECHANISMS=PLAIN
        KAFKA_SASL_MECHANISM_INTER_BROKER_PROTOCOL=PLAIN
        KAFKA_SASL_MECHANISM_CONTROLLER_PROTOCOL=PLAIN
        KAFKA_OPTS=-Djava.security.auth.login.config=HOME/jaas.conf",
    );
    node.put(
        "jaas.conf",
        &format!(
            "/* For the broker. */\r\nKafkaServer {{\r\n  {PLAIN_MODULE}\r\n  username=\"admin\" password=\"admin-s3cret\"\r\n  \
             user_admin=\"admin-s3cret\"\r\n  // user_gone=\"gone-s3cret\"\r\n  user_alice=\"a//b\";\r\n}};\r\n\
             KafkaClient {{ {PLAIN_MODULE} username=\"alice\" password=\"a//b\"; }};\r\n"
        ),
    );
    let _broker = node.setup.start();
    let admits = |user, password| node.admits(19092, &login("SASL_PLAINTEXT", "PLAIN", user, password));
    assert!(admits("alice", "a//b") && admits("admin", "admin-s3cret"));
    assert!(!admits("alice", "a") && !admits("gone", "gone-s3cret") && !node.is_open(19092));

    let mut command =
        node.command(19092, "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN", "topics list");
    assert!(!command.output().unwrap().status.success());
    assert!(
        command
            .env("KAFKA_OPTS", "-Djava.security.auth.login.config=jaas.conf")
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[test]
fn confluents_image_with_keystores_and_files_of_credentials() {
    let node = Node::new().with_certificates().variables(CONFLUENT).variables(
        "KAFKA_LISTENERS=SSL://HOST:19091,CONTROLLER://HOST:19093,SASL_SSL://HOST:19092
        KAFKA_ADVERTISED_LISTENERS=SSL://HOST:19091,SASL_SSL://HOST:19092
        KAFKA_LISTENER_SECURITY_PROTOCOL_MAP=CONTROLLER:SSL,SSL:SSL,SASL_SSL:SASL_SSL
        KAFKA_INTER_BROKER_LISTENER_NAME=SSL
        KAFKA_SSL_KEYSTORE_FILENAME=HOME/keystore.jks
        KAFKA_SSL_KEYSTORE_CREDENTIALS=HOME/store_creds
        KAFKA_SSL_KEY_CREDENTIALS=HOME/key_creds
        KAFKA_SSL_TRUSTSTORE_FILENAME=HOME/truststore.jks
        KAFKA_SSL_TRUSTSTORE_CREDENTIALS=HOME/store_creds
        KAFKA_SSL_CLIENT_AUTH=required
        KAFKA_SASL_ENABLED_MECHANISMS=PLAIN
        KAFKA_LISTENER_NAME_SASL__SSL_PLAIN_SASL_JAAS_CONFIG=org.apache.kafka.common.security.plain.PlainLoginModule required user_bob=\"bob-s3cret\";",
    );
    node.make_keystore("keystore.jks", "key-s3cret");
    node.make_truststore("truststore.jks", "JKS");
    node.run("echo store-s3cret >store_creds; echo key-s3cret >key_creds");
    let broker = node.setup.start();
    assert_eq!(
        [Some("alice"), Some("mallory"), None].map(|name| node.admits(19091, &certificate(name))),
        [true, false, false]
    );
    let admits = |password| node.admits(19092, &login("SASL_SSL", "PLAIN", "bob", password));
    assert!(admits("bob-s3cret") && !admits("wrong"));
    let log = broker.stop_for_log();
    assert!(!log.contains("s3cret"), "{log}");
}

#[test]
fn bitnamis_image_with_its_own_variables_and_mounted_stores() {
    let node = Node::new().with_certificates().variables(BITNAMI).variables(
        "KAFKA_CFG_LISTENERS=CLIENT://HOST:19092,INTERNAL://HOST:19091,MUTUAL://HOST:19094,CONTROLLER://HOST:19093
        KAFKA_CFG_LISTENER_SECURITY_PROTOCOL_MAP=CLIENT:SASL_SSL,INTERNAL:SASL_PLAINTEXT,MUTUAL:SSL,CONTROLLER:SASL_PLAINTEXT
        KAFKA_CFG_INTER_BROKER_LISTENER_NAME=INTERNAL
        KAFKA_CFG_SASL_MECHANISM_INTER_BROKER_PROTOCOL=PLAIN
        KAFKA_CFG_SASL_MECHANISM_CONTROLLER_PROTOCOL=PLAIN
        KAFKA_CLIENT_LISTENER_NAME=CLIENT
        KAFKA_CLIENT_USERS=alice,bob
        KAFKA_CLIENT_PASSWORDS=alice-s3cret,bob-s3cret
        KAFKA_INTER_BROKER_USER=broker
        KAFKA_INTER_BROKER_PASSWORD=broker-s3cret
        KAFKA_CONTROLLER_USER=controller
        KAFKA_CONTROLLER_PASSWORD=controller-s3cret
        KAFKA_CERTIFICATE_PASSWORD=store-s3cret
        KAFKA_MOUNTED_CONF_DIR=HOME/config",
    );
    node.run("mkdir -p config/certs");
    node.make_keystore("config/certs/kafka.keystore.jks", "store-s3cret");
    node.make_truststore("config/certs/kafka.truststore.jks", "JKS");
    let broker = node.setup.start();
    for (port, protocol, mechanism, user, password, expected) in [
        (19092, "SASL_SSL", "PLAIN", "alice", "alice-s3cret", true),
        (19092, "SASL_SSL", "SCRAM-SHA-512", "bob", "bob-s3cret", true),
        (19092, "SASL_SSL", "PLAIN", "alice", "bob-s3cret", false),
        (19092, "SASL_SSL", "PLAIN", "user", "bitnami", false),
        (19092, "SASL_SSL", "PLAIN", "controller", "controller-s3cret", false),
        (19091, "SASL_PLAINTEXT", "PLAIN", "broker", "broker-s3cret", true),
    ] {
        assert_eq!(
            node.admits(port, &login(protocol, mechanism, user, password)),
            expected,
            "{user} by {mechanism}"
        );
    }
    assert!(!node.is_open(19091));
    assert!(node.admits(19094, &certificate(Some("alice"))) && !node.admits(19094, &certificate(None)));
    let log = broker.stop_for_log();
    assert!(!log.contains("s3cret"), "{log}");
}

#[test]
fn javas_truststore_stands_in_for_the_systems_authorities() {
    let node =
        Node::new().with_certificates().file("listeners=SSL://HOST:19092\nssl.keystore.location=broker.pem");
    node.make_truststore("truststore.p12", "PKCS12");
    let _broker = node.setup.start();
    let complaint = |options: &str| {
        let mut command = node.command(19092, "security.protocol=SSL", "topics list");
        let output = command.env("SSL_CERT_FILE", "ca.crt").env("KAFKA_OPTS", options).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    let store = "-Djavax.net.ssl.trustStore=truststore.p12";
    assert_eq!(complaint(&format!("{store} -Djavax.net.ssl.trustStorePassword=store-s3cret")), "");
    assert!(complaint(store).contains("set -Djavax.net.ssl.trustStorePassword"));
    assert!(complaint("-Djavax.net.ssl.trustStore=other.crt").contains("no authority in the truststore"));
}

/// What the operator writes for a node with a listener for clients, 19092, that has this protocol.
fn strimzi(protocol: &str, rest: &str) -> Node {
    let internal = ["controlplane-19090", "replication-19091"].map(|name| {
        format!(
            "listener.name.{name}.ssl.keystore.location=HOME/broker.p12
            listener.name.{name}.ssl.keystore.password=${{strimzienv:CERTS_STORE_PASSWORD}}
            listener.name.{name}.ssl.keystore.type=PKCS12
            listener.name.{name}.ssl.truststore.location=HOME/truststore.p12
            listener.name.{name}.ssl.truststore.password=${{strimzienv:CERTS_STORE_PASSWORD}}
            listener.name.{name}.ssl.truststore.type=PKCS12
            listener.name.{name}.ssl.client.auth=required\n"
        )
    });
    let node = Node::new().with_certificates().variables("CERTS_STORE_PASSWORD=store-s3cret").file(&format!(
        "##########\n# Node ID\n##########
        node.id=0
        broker.rack=${{strimzidir:HOME/init:rack.id}}
        process.roles=broker,controller
        controller.listener.names=CONTROLPLANE-19090
        controller.quorum.voters=0@HOST:19090
        {}
        listener.security.protocol.map=CONTROLPLANE-19090:SSL,REPLICATION-19091:SSL,PLAIN-19092:{protocol}
        listeners=CONTROLPLANE-19090://HOST:19090,REPLICATION-19091://HOST:19091,PLAIN-19092://HOST:19092
        inter.broker.listener.name=REPLICATION-19091
        sasl.enabled.mechanisms=
        ssl.endpoint.identification.algorithm=HTTPS
        config.providers=strimzienv,strimzifile,strimzidir
        config.providers.strimzienv.class=org.apache.kafka.common.config.provider.EnvVarConfigProvider
        config.providers.strimzienv.param.allowlist.pattern=.*
        config.providers.strimzifile.class=org.apache.kafka.common.config.provider.FileConfigProvider
        config.providers.strimzifile.param.allowed.paths=HOME
        config.providers.strimzidir.class=org.apache.kafka.common.config.provider.DirectoryConfigProvider
        config.providers.strimzidir.param.allowed.paths=HOME
        {rest}",
        internal.concat()
    ));
    node.put("init/rack.id", "zone-a\n");
    node.make_truststore("truststore.p12", "PKCS12");
    node
}

#[test]
fn strimzis_open_listener_leaves_the_one_for_brokers_closed() {
    let node = strimzi("PLAINTEXT", "");
    let _broker = node.setup.start();
    assert!(node.admits(19092, "") && !node.admits(19091, &certificate(None)));
    let node = node
        .file("config.providers=k\nconfig.providers.k.class=io.strimzi.kafka.KubernetesSecretConfigProvider");
    assert!(node.setup.refusal().contains("KubernetesSecretConfigProvider"));
}

#[test]
fn strimzis_users_are_stored_through_the_listener_for_brokers() {
    let node = strimzi(
        "SASL_PLAINTEXT",
        &format!(
            "listener.name.plain-19092.scram-sha-512.sasl.jaas.config={SCRAM_MODULE};
            listener.name.plain-19092.sasl.enabled.mechanisms=SCRAM-SHA-512
            {AUTHORIZER}
            super.users=User:CN=broker;User:CN=alice"
        ),
    );
    let broker = node.setup.start();
    broker.expect_log(&["ERROR", "nobody can log in to the listener PLAIN-19092"]);
    let bob = login("SASL_PLAINTEXT", "SCRAM-SHA-512", "bob", "bob-s3cret");
    assert!(!node.admits(19092, &bob) && !node.is_open(19092));
    node.put("password", "bob-s3cret\n");
    let create = |name| {
        let mut command = node.command(19091, &certificate(Some(name)), "users create bob");
        command.stdin(fs::File::open(node.setup.home().join("password")).unwrap()).output().unwrap()
    };
    assert!(!create("mallory").status.success());
    let created = create("alice");
    assert!(created.status.success() && node.admits(19092, &bob), "{created:?}");
    assert!(!node.command(19092, &bob, "topics create t").output().unwrap().status.success());
}

#[test]
fn a_placeholder_is_resolved_only_at_start_and_its_value_stays_secret() {
    let jaas = format!("sasl.jaas.config={PLAIN_MODULE} user_admin=\"${{env:ADMIN_PASSWORD}}\";");
    let setup = with_users(&["config.providers=env", "broker.rack=${env:ADMIN_PASSWORD}", &jaas])
        .unset("listener.name.sasl_plaintext.plain.sasl.jaas.config");
    assert!(setup.refusal().contains("${env:ADMIN_PASSWORD}, but that variable is unset"));
    let setup = setup.variable("ADMIN_PASSWORD=admin-s3cret");
    let refusal = setup.clone().set("log.dirs=/proc/${env:ADMIN_PASSWORD}").refusal();
    assert!(refusal.contains("/proc/${env:ADMIN_PASSWORD}") && !refusal.contains("s3cret"), "{refusal}");

    let broker = setup.start();
    assert_eq!(try_log_in(&mut broker.client(), "admin", "${env:ADMIN_PASSWORD}").error_code, 58);
    let mut admin = log_in(&broker, "admin");
    let topic = new_topic("t", 1, &["retention.ms=${env:ADMIN_PASSWORD}"]);
    let created = admin.call(&create_request([topic]), 7);
    let resource = DescribeConfigsResource::default().with_resource_type(4).with_resource_name(text("1"));
    let request =
        DescribeConfigsRequest::default().with_resources(vec![resource.with_configuration_keys(None)]);
    let described = admin.call(&request.with_include_synonyms(true), 4);
    assert!(created.topics[0].error_code == 40 && described.results[0].configs.len() > 100);
    assert!(!format!("{created:?}{described:?}{}", broker.stop_for_log()).contains("s3cret"));
}

#[test]
fn a_listener_that_nobody_can_log_in_to_stops_the_start_until_a_user_is_stored() {
    let named = with_users(&[]);
    let stored = named.clone().unset("listener.name.sasl_plaintext.plain.sasl.jaas.config");
    let refusal = stored.refusal();
    assert!(
        refusal.contains("nobody can log in to the listener SASL_PLAINTEXT") && refusal.contains("user_NAME"),
        "{refusal}"
    );
    let broker = named.start();
    assert_eq!(logins::store(&mut log_in(&broker, "admin"), "carol", "carol-s3cret", 4096), 0);
    broker.stop();
    assert!(
        stored
            .clone()
            .set("sasl.enabled.mechanisms=SCRAM-SHA-512")
            .refusal()
            .contains("a user for SCRAM-SHA-512")
    );
    log_in(&stored.start(), "carol").ping();
}
