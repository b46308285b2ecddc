//! The one table of settings. Names, types, defaults and ranges are Kafka's, except where
//! `docs/settings.md` says otherwise.

use super::effect::NoEffect;
use super::value::Kind::{self, AnyCase, AnyOf, Bool, List, Number, OneOf, Password, Ratio, Replicas, Text};
use super::value::Value;

#[derive(Clone, Copy, Debug)]
pub(super) struct Setting {
    /// The name in `server.properties`, or the topic's name for it if it has no other.
    pub name: &'static str,
    pub scope: Scope,
    pub kind: Kind,
    pub default: Option<&'static str>,
    /// What the setting does; if it is not `honoured`, why it does nothing.
    pub meaning: &'static str,
    pub honoured: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Broker,
    /// Stands in for the setting `of` when that is unset, multiplied by `factor`. Earlier rows win.
    Fallback {
        of: &'static str,
        factor: i64,
    },
    /// The broker's default for the topic setting of this name.
    Inherited(&'static str),
    Topic,
    /// In the table of groups only.
    Group,
}

impl Setting {
    pub(super) fn broker_name(&self) -> Option<&'static str> {
        (!matches!(self.scope, Scope::Topic | Scope::Group)).then_some(self.name)
    }

    pub(super) fn topic_name(&self) -> Option<&'static str> {
        match self.scope {
            Scope::Inherited(name) => Some(name),
            Scope::Topic => Some(self.name),
            Scope::Broker | Scope::Fallback { .. } | Scope::Group => None,
        }
    }

    pub(super) fn default_value(&self) -> Option<Value> {
        self.default.map(|text| self.kind.parse(text).expect("a default is valid"))
    }

    /// What to tell a client that sets it as `name`, if that does nothing.
    pub(super) fn no_effect(&self, name: &str) -> Option<NoEffect> {
        (!self.honoured).then(|| NoEffect { name: name.to_owned(), reason: self.meaning.to_owned() })
    }
}

pub(super) fn for_broker(name: &str) -> Option<&'static Setting> {
    TABLE.iter().find(|setting| setting.broker_name() == Some(name))
}

pub(super) fn for_topic(name: &str) -> Option<&'static Setting> {
    TABLE.iter().find(|setting| setting.topic_name() == Some(name))
}

pub(super) const TIERING: &str = "spool lacks tiered storage";
pub(super) const NO_OFFLOAD: &str =
    "it does not apply, since a group's own core runs its assignor, in slices if the assignment is large";

const NEVER: &str = "9223372036854775807";
const WEEK_MS: &str = "604800000";
const MINUTE_MS: i64 = 60_000;
const HOUR_MS: i64 = 60 * MINUTE_MS;

const fn between(min: i64, max: i64) -> Kind {
    Kind::Int { min, max }
}

pub(super) const fn int(min: i64) -> Kind {
    between(min, i32::MAX as i64)
}

pub(super) const fn long(min: i64) -> Kind {
    between(min, i64::MAX)
}

pub(super) type Str = &'static str;

pub(super) const fn broker(name: Str, kind: Kind, default: Str, meaning: Str) -> Setting {
    Setting { default: Some(default), ..optional(name, kind, meaning) }
}

const fn optional(name: Str, kind: Kind, meaning: Str) -> Setting {
    Setting { name, scope: Scope::Broker, kind, default: None, meaning, honoured: true }
}

const fn fallback(name: Str, of: Str, factor: i64, kind: Kind, meaning: Str) -> Setting {
    Setting { scope: Scope::Fallback { of, factor }, ..optional(name, kind, meaning) }
}

const fn inherited(name: Str, topic: Str, kind: Kind, default: Str, meaning: Str) -> Setting {
    Setting { scope: Scope::Inherited(topic), ..broker(name, kind, default, meaning) }
}

const fn unused(name: Str, topic: Str, kind: Kind, default: Str, why: Str) -> Setting {
    Setting { honoured: false, ..inherited(name, topic, kind, default, why) }
}

const fn of_topic(name: Str, kind: Kind, default: Str, meaning: Str) -> Setting {
    Setting { scope: Scope::Topic, ..broker(name, kind, default, meaning) }
}

const fn unused_topic(name: Str, kind: Kind, default: Str, why: Str) -> Setting {
    Setting { honoured: false, ..of_topic(name, kind, default, why) }
}

#[rustfmt::skip]
pub(super) static TABLE: &[Setting] = &[
    broker("node.id", int(0), "1", "This node's id."),
    optional("broker.id", int(-1), "The older name of `node.id`. If both are set they must agree; -1 counts as unset."),
    optional("broker.rack", Text, "This broker's rack. A partition's replicas go to different racks."),
    optional("process.roles", AnyOf(&["broker", "controller"]),
        "Unset: a broker, and a controller too unless the settings show that it is none."),
    optional("controller.quorum.voters", List,
        "The controllers, each as `id@host:port`. They [found the cluster](cluster.md) if all are empty."),
    optional("controller.quorum.bootstrap.servers", List, "The same as `host:port`, if `controller.quorum.voters` is unset."),
    optional("controller.listener.names", List, "The listener on which a controller accepts connections from the other nodes."),
    broker("controller.quorum.auto.join.enable", Bool, "false",
        "Whether a controller that joins a running cluster becomes a voter without `spool cluster add-voter`."),
    broker("controller.quorum.election.timeout.ms", int(100), "1000",
        "Voters elect a new controller after 1 to 1.5 times this long without hearing from the active one."),
    broker("metadata.log.max.record.bytes.between.snapshots", long(1), "20971520",
        "After this many bytes the metadata log is replaced by a snapshot."),
    broker("broker.heartbeat.interval.ms", int(1), "2000", "How often a broker reports to the controller."),
    broker("broker.session.timeout.ms", int(1), "9000", "How long a broker may be silent before the controller fences it."),
    broker("controlled.shutdown.enable", Bool, "true", "Whether SIGTERM hands the broker's partitions over first."),
    broker("auto.leader.rebalance.enable", Bool, "true", "Whether leadership returns to each partition's first replica."),
    broker("leader.imbalance.check.interval.seconds", long(1), "300", "How often it does."),
    optional("inter.broker.listener.name", Text, "The listener that followers fetch from. Unset: `PLAINTEXT`, or else the first."),
    broker("replica.lag.time.max.ms", int(1), "30000", "A follower that has not caught up for this long leaves the ISR."),
    broker("replica.fetch.wait.max.ms", int(0), "500", "The longest that a follower's fetch waits for records."),
    broker("replica.fetch.min.bytes", int(0), "1", "The bytes that a follower's fetch waits for."),
    broker("replica.fetch.max.bytes", int(0), "1048576", "The most bytes that a follower fetches of one partition. A larger first batch still comes."),
    broker("replica.fetch.response.max.bytes", int(0), "10485760", "The most bytes that a follower fetches in one request."),
    broker("replica.fetch.backoff.ms", int(0), "1000", "The longest pause of a follower after errors. The first pauses are shorter."),
    broker("replica.socket.timeout.ms", int(1), "30000", "How long a follower waits for a silent leader before it connects again."),
    broker("replica.socket.receive.buffer.bytes", int(-1), "65536", "`SO_RCVBUF` of a follower's sockets. -1 lets the kernel tune it."),
    optional("replica.selector.class", OneOf(&["", "org.apache.kafka.common.replica.RackAwareReplicaSelector"]),
        "If set, a consumer with `client.rack` is sent to an in-sync replica in that rack."),
    broker("leader.replication.throttled.rate", long(0), NEVER,
        "The bytes a second that the broker sends of throttled replicas to followers outside the ISR."),
    broker("follower.replication.throttled.rate", long(0), NEVER,
        "The bytes a second that the broker fetches for throttled replicas outside the ISR."),

    optional("config.providers", List, "The [providers](#config-providers) that placeholders in the settings may name."),
    broker("listeners", List, "PLAINTEXT://127.0.0.1:9092",
        "Where to listen, each as `NAME://host:port`. An empty host is every interface; port 0 is any free port."),
    optional("advertised.listeners", List,
        "What clients are told to connect to. Unset: the listener's own address, with the machine's host name \
         for an empty or wildcard host."),
    optional("listener.security.protocol.map", List,
        "The [protocol](security.md) of each listener, as `NAME:PROTOCOL`. One that is named after its protocol needs none."),
    optional("security.inter.broker.protocol", AnyCase(&["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]),
        "Names the listener that followers fetch from, if `inter.broker.listener.name` is unset."),
    broker("ssl.keystore.type", Text, "JKS", "`JKS`, `PKCS12` or `PEM`. Under each of them a file of any of the three opens."),
    optional("ssl.keystore.location", Text, "A file with the private key, the certificate and its chain. It is read again when it changes."),
    optional("ssl.keystore.password", Password, "Opens a keystore in JKS or PKCS12."),
    optional("ssl.keystore.key", Password, "The private key as PEM text, in place of the file."),
    optional("ssl.keystore.certificate.chain", Password, "The certificate and its chain as PEM text, with `ssl.keystore.key`."),
    optional("ssl.key.password", Password, "Opens a key in encrypted PKCS #8, or one whose password is not its keystore's."),
    broker("ssl.truststore.type", Text, "JKS", "As `ssl.keystore.type`."),
    optional("ssl.truststore.location", Text,
        "A file with the authorities that sign the certificates of clients and other nodes. It is read again when it changes."),
    optional("ssl.truststore.password", Password, "Opens a truststore in PKCS12. One in JKS opens without, but is then not checked for damage."),
    optional("ssl.truststore.certificates", Password, "The authorities as PEM text, in place of the file."),
    broker("ssl.client.auth", AnyCase(&["none", "requested", "required"]), "none", "Whether clients show a certificate."),
    broker("ssl.principal.mapping.rules", Text, "DEFAULT", "How a certificate's subject becomes a user's name."),
    broker("ssl.enabled.protocols", List, "TLSv1.2,TLSv1.3", "The versions of TLS. Older ones are never spoken."),
    broker("ssl.protocol", Text, "TLSv1.3",
        "The newest version with which this node dials others: `TLSv1.3` or `TLSv1.2`. As in Kafka, only `ssl.enabled.protocols` keeps 1.2 out."),
    broker("ssl.allow.dn.changes", Bool, "true", "Whether a replaced keystore may have a certificate with another subject."),
    broker("ssl.allow.san.changes", Bool, "true", "Whether its certificate may lack an alternative name that the one in use has."),
    optional("ssl.cipher.suites", List, "The cipher suites, by their IANA names. Unset: all of rustls's."),
    broker("ssl.endpoint.identification.algorithm", Text, "https",
        "If it is empty, another node's certificate need not name the host that was dialled."),
    optional("sasl.enabled.mechanisms", List, "Of `PLAIN`, `SCRAM-SHA-256`, `SCRAM-SHA-512` and `OAUTHBEARER`. A listener with SASL needs one."),
    optional("sasl.jaas.config", Password,
        "Users as `user_NAME=\"password\"`, and the `username` and `password` with which this node logs in to others."),
    optional("sasl.mechanism.inter.broker.protocol", Text, "The mechanism with which it logs in to a leader. Unset: the listener's first, of those with a password if it has any."),
    optional("sasl.mechanism.controller.protocol", Text, "The same for a controller."),
    optional("sasl.oauthbearer.jwks.endpoint.url", Text,
        "Where the keys are that sign [tokens](security.md#oauthbearer), as `https://`, `http://` or `file:`. OAUTHBEARER needs it."),
    broker("sasl.oauthbearer.jwks.endpoint.refresh.ms", long(1), "3600000",
        "How often they are fetched again. A token of an unknown key has that done at once."),
    broker("sasl.oauthbearer.jwks.endpoint.retry.backoff.ms", long(0), "100", "The pause after a failed fetch, which doubles each time."),
    broker("sasl.oauthbearer.jwks.endpoint.retry.backoff.max.ms", long(0), "10000",
        "The longest such pause, and for how long a node tries at its start."),
    optional("sasl.oauthbearer.expected.audience", List, "A token's `aud` must have one of these. OAUTHBEARER needs it."),
    optional("sasl.oauthbearer.expected.issuer", Text, "A token's `iss` must be this. OAUTHBEARER needs it."),
    broker("sasl.oauthbearer.allow.unverified.audience", Bool, "false", "Whether the expected audience may be unset, so that any passes."),
    broker("sasl.oauthbearer.allow.unverified.issuer", Bool, "false", "The same for the issuer."),
    broker("sasl.oauthbearer.clock.skew.seconds", between(0, 86_400), "30", "By how much a token may be early or late."),
    broker("sasl.oauthbearer.sub.claim.name", Text, "sub", "The claim of a token that names its user."),
    optional("sasl.oauthbearer.token.endpoint.url", Text, "Where this node gets its own tokens, if [brokers log in](security.md#between-nodes) by OAUTHBEARER."),
    optional("sasl.oauthbearer.client.credentials.client.id", Text, "Its client id at the token endpoint. Unset: `clientId` of the JAAS entry."),
    optional("sasl.oauthbearer.client.credentials.client.secret", Password, "Its client secret at the token endpoint. Unset: `clientSecret` of the JAAS entry."),
    optional("sasl.oauthbearer.scope", Text, "The scope that it asks for. Unset: `scope` of the JAAS entry."),
    broker("sasl.oauthbearer.header.urlencode", Bool, "false", "Whether the client id, the secret and the scope are URL-encoded."),
    broker("sasl.login.connect.timeout.ms", int(1), "10000", "With `sasl.login.read.timeout.ms`, how long a request for a token may take."),
    broker("sasl.login.read.timeout.ms", int(1), "10000", "It is added to `sasl.login.connect.timeout.ms`."),
    optional("sasl.login.callback.handler.class", Text, "Only Kafka's `OAuthBearerLoginCallbackHandler`, whose work spool does."),
    optional("sasl.oauthbearer.jwt.retriever.class", Text,
        "Only Kafka's `DefaultJwtRetriever`, `ClientCredentialsJwtRetriever` or `FileJwtRetriever`, whose work spool does."),
    optional("sasl.oauthbearer.jwt.validator.class", Text, "Only Kafka's `DefaultJwtValidator` or `BrokerJwtValidator`, whose work spool does."),
    optional("sasl.server.callback.handler.class", Text, "Only Kafka's `OAuthBearerValidatorCallbackHandler`, whose work spool does."),
    broker("sasl.server.max.receive.size", int(1), "524288", "The largest request with a token. One with a password has 16 KiB at most."),
    broker("connections.max.reauth.ms", long(0), "0",
        "How long a SASL [session](security.md#sessions) lasts before its client must log in again. 0: no limit but its token's."),
    broker("connection.failed.authentication.delay.ms", int(0), "100", "How long a refused login waits for its answer."),
    optional("authorizer.class.name", Text,
        "`org.apache.kafka.metadata.authorizer.StandardAuthorizer` denies whatever no [ACL](security.md#acls) allows."),
    optional("super.users", Text, "Principals that may do everything, as `User:alice;User:bob`."),
    broker("allow.everyone.if.no.acl.found", Bool, "false", "Whether a resource that no ACL names is open to all."),
    broker("quota.window.num", int(1), "11", "A client may run ahead of its quota by one window fewer than this."),
    broker("quota.window.size.seconds", int(1), "1", "The length of such a window, and the longest pause for request time or a new connection."),
    broker("controller.quota.window.num", int(1), "11", "A client may run ahead of its `controller_mutation_rate` by so many windows."),
    broker("controller.quota.window.size.seconds", int(1), "1", "The length of such a window."),
    optional("host.name", Text, "From old Kafkas: the host to listen on, if `listeners` is unset."),
    optional("port", between(0, 65535), "From old Kafkas: the port to listen on, if `listeners` is unset."),
    optional("advertised.host.name", Text,
        "From old Kafkas: the first listener's advertised host, if `advertised.listeners` is unset."),
    optional("advertised.port", between(0, 65535),
        "From old Kafkas: the first listener's advertised port, if `advertised.listeners` is unset."),
    broker("socket.send.buffer.bytes", int(-1), "102400", "`SO_SNDBUF` of client sockets. -1 lets the kernel tune it."),
    broker("socket.receive.buffer.bytes", int(-1), "102400",
        "`SO_RCVBUF` of client sockets. -1 lets the kernel tune it."),
    broker("socket.listen.backlog.size", int(1), "50", "How many connections may wait to be accepted."),
    broker("socket.request.max.bytes", int(1), "104857600", "The largest request. A larger one closes its connection."),
    broker("connections.max.idle.ms", long(i64::MIN), "600000",
        "How long a connection may stay silent before it is closed. Negative: for ever."),
    broker("max.connections", int(0), "2147483647", "The most connections open at once. The listener for followers is exempt, unless it is the only one."),
    broker("max.connection.creation.rate", int(0), "2147483647",
        "The most new connections a second; further ones wait. The listener for followers is exempt, unless it is the only one."),
    broker("max.connections.per.ip", int(0), "2147483647", "The most connections from one address."),
    optional("max.connections.per.ip.overrides", Text, "Other limits for some hosts, as `host:count,host:count`."),
    broker("fetch.max.bytes", int(1024), "57671680",
        "The most record bytes in a Fetch reply. A larger first batch is still sent whole."),
    broker("max.incremental.fetch.session.cache.slots", int(0), "1000", "The most fetch sessions kept at once."),
    broker("max.request.partition.size.limit", int(1), "2000", "The most partitions in a DescribeTopicPartitions reply."),

    optional("log.dirs", List, "The data directories. A new partition goes to the one with the fewest."),
    broker("log.dir", List, "./spool-data", "The data directories, if `log.dirs` is unset."),
    broker("num.recovery.threads.per.data.dir", int(1), "2", "How many threads check the logs of each data directory at start."),
    broker("log.retention.check.interval.ms", long(1), "300000", "How often retention looks for segments to delete."),
    broker("log.cleaner.enable", Bool, "true", "Whether logs are compacted at all."),
    broker("log.cleaner.threads", int(0), "1", "How many logs are compacted at once; at most one for each shard."),
    broker("log.cleaner.backoff.ms", long(0), "15000",
        "How often each shard looks for logs to compact. Less than 10 counts as 10."),
    broker("log.cleaner.dedupe.buffer.size", long(1024), "134217728",
        "The most memory for keys during compaction, over all threads. A key takes 32 bytes."),
    broker("log.cleaner.io.max.bytes.per.second", Number, "1.7976931348623157E308",
        "The most that compaction reads and writes in a second, over all threads."),
    broker("producer.id.expiration.ms", int(1), "86400000",
        "How long a partition remembers an idempotent producer that has stopped writing."),
    broker("auto.create.topics.enable", Bool, "true", "Whether a Metadata request may create the topics it asks for."),
    broker("delete.topic.enable", Bool, "true", "Whether topics may be deleted."),
    broker("num.partitions", int(1), "1", "The partitions of a topic whose creator names no number."),
    broker("default.replication.factor", between(1, i16::MAX as i64), "1",
        "The replicas of a topic whose creator names no number. Unset: three. With fewer brokers it has one on each, \
         and gains the others as brokers join."),

    broker("group.initial.rebalance.delay.ms", int(0), "3000",
        "How long an empty classic group waits for more members before it assigns. Each new member renews the wait."),
    broker("group.min.session.timeout.ms", int(0), "6000", "The shortest session that a classic member may ask for."),
    broker("group.max.session.timeout.ms", int(0), "1800000", "The longest session that a classic member may ask for."),
    broker("group.max.size", int(1), "2147483647", "The most members of a classic group. More than 10,000 never join."),
    broker("group.consumer.max.size", int(1), "2147483647", "The same for a group of the consumer protocol."),
    broker("group.consumer.session.timeout.ms", int(1), "45000",
        "How long a member of the consumer protocol may be silent."),
    broker("group.consumer.heartbeat.interval.ms", int(1), "5000", "How often such a member is told to send a heartbeat."),
    broker("group.consumer.assignment.interval.ms", int(0), "1000",
        "The least time between two runs of a group's assignor. Changes meanwhile wait for a later heartbeat."),
    broker("group.consumer.min.session.timeout.ms", int(1), "45000",
        "The least `consumer.session.timeout.ms` that [a single group](groups.md#settings-of-one-group) may have."),
    broker("group.consumer.max.session.timeout.ms", int(1), "60000", "The most `consumer.session.timeout.ms` of a group."),
    broker("group.consumer.min.heartbeat.interval.ms", int(1), "5000", "The least `consumer.heartbeat.interval.ms` of a group."),
    broker("group.consumer.max.heartbeat.interval.ms", int(1), "15000", "The most `consumer.heartbeat.interval.ms` of a group."),
    broker("group.consumer.min.assignment.interval.ms", int(0), "0", "The least `consumer.assignment.interval.ms` of a group."),
    broker("group.consumer.max.assignment.interval.ms", int(0), "15000", "The most `consumer.assignment.interval.ms` of a group."),
    Setting { honoured: false, ..broker("group.consumer.assignor.offload.enable", Bool, "true", NO_OFFLOAD) },
    broker("group.consumer.assignors", AnyOf(&["uniform", "range",
        "org.apache.kafka.coordinator.group.assignor.UniformAssignor",
        "org.apache.kafka.coordinator.group.assignor.RangeAssignor"]), "uniform,range",
        "The assignors that such a member may ask for. The first is the default."),
    broker("group.consumer.migration.policy", AnyCase(&["bidirectional", "upgrade", "downgrade", "disabled"]),
        "bidirectional", "Which way a group with members may move between the classic and the consumer protocol."),
    broker("offsets.retention.minutes", int(1), "10080",
        "How long an offset is kept once its group is empty, or no longer reads its topic."),
    broker("offsets.retention.check.interval.ms", long(1), "600000", "How often offsets and empty groups are expired."),
    broker("offset.metadata.max.bytes", int(0), "4096", "The longest text that may be committed with an offset."),
    broker("offsets.topic.num.partitions", between(1, 10_000), "50", "The partitions of `__consumer_offsets`, when it is made."),
    broker("offsets.topic.replication.factor", between(1, i16::MAX as i64), "3",
        "Its replicas. With fewer brokers it has one on each, and gains the others as brokers join."),
    broker("offsets.topic.segment.bytes", int(1024), "104857600", "Its `segment.bytes`, when it is made."),
    broker("spool.group.memory.bytes", long(1 << 16), "1073741824",
        "The memory that all groups and their offsets may take. It is apart from `spool.memory.bytes`."),
    broker("transaction.max.timeout.ms", int(1), "900000", "The longest `transaction.timeout.ms` that a producer may ask for."),
    broker("transactional.id.expiration.ms", int(1), "604800000", "How long a transactional id is kept after its last transaction."),
    broker("transaction.remove.expired.transaction.cleanup.interval.ms", int(1), "3600000", "How often expired ids are looked for."),
    broker("transaction.state.log.num.partitions", between(1, 10_000), "50", "The partitions of `__transaction_state`, when it is made."),
    broker("transaction.state.log.replication.factor", between(1, i16::MAX as i64), "3",
        "Its replicas. With fewer brokers it has one on each, and gains the others as brokers join."),
    broker("transaction.state.log.min.isr", int(1), "2", "Its `min.insync.replicas`, when it is made. Unset: 2 counts as 1 while it has fewer than three replicas."),
    broker("transaction.state.log.segment.bytes", int(1024), "104857600", "Its `segment.bytes`, when it is made."),
    broker("spool.transaction.memory.bytes", long(1 << 16), "1073741824",
        "The memory that all transactional ids may take. It is apart from `spool.memory.bytes`."),

    optional("spool.cores", between(1, 1024),
        "The number of shards. Unset: one for each CPU that the affinity mask and the cgroup quota allow."),
    broker("spool.pin", AnyCase(&["auto", "true", "false"]), "auto",
        "Whether each shard is [pinned](tuning.md#cpus) to a CPU. `auto`: unless a cgroup quota allows fewer CPUs \
         than the affinity mask."),
    optional("spool.cluster.id", Text,
        "The id that a new cluster gets, of up to 255 bytes. The node refuses to be in a cluster with another. Unset: a \
         random one, and any cluster."),
    optional("spool.jaas.file", Text, "A [JAAS file](security.md#jaas-files). Unset: the one that `KAFKA_OPTS` names."),
    broker("spool.io", AnyCase(&["auto", "uring", "threads"]), "auto",
        "What runs a shard's [file I/O](install.md#io_uring-or-threads). `auto`: io_uring, or threads where that is refused."),
    broker("spool.fetch.path", AnyCase(&["auto", "sendfile", "splice", "mmap", "copy"]), "auto",
        "How records travel from a segment to a socket."),
    broker("spool.append.path", AnyCase(&["uring", "pwrite"]), "uring",
        "How records are written to a segment. `uring`: as `spool.io` says. `pwrite`: by the shard, which waits for the call."),
    broker("spool.spin.us", between(0, 1_000_000), "300",
        "How long a shard polls after its last work before it sleeps. Under a CPU quota it polls only if this is set."),
    optional("spool.memory.bytes", long(4 << 20),
        "The whole process's budget for requests, replies and caches. Unset: 64 MiB for each shard, plus room \
         for the largest request, and at most a quarter of the cgroup's limit."),
    broker("spool.stall.timeout.ms", int(1), "30000",
        "How long a client may take over a half-sent request, or leave a reply unread."),
    broker("spool.authentication.timeout.ms", int(1), "10000", "How long a new connection may take over TLS and SASL."),
    broker("spool.disk.reserve.bytes", long(0), "33554432",
        "The room that each data directory holds back, so that topics and records can be deleted and offsets committed \
         on a full disk. It is at most a sixteenth of the file system."),
    broker("spool.scrub.bytes.per.second", long(0), "33554432",
        "The fastest that the [scrub](storage.md#the-scrub) reads a broker's segments. 0: there is no scrub."),
    optional("spool.feature.level", between(1, u16::MAX as i64),
        "While this node is in the cluster, its [feature level](cluster.md#upgrading) rises no higher. Unset: it rises \
         once every node supports the next."),
    broker("spool.max.partitions", int(1), "100000", "The most partitions that all topics together may have."),
    optional("spool.metrics.listener", Text, "The `host:port` that serves [metrics, health checks and a page](operations.md). Unset: off."),
    broker("spool.shard.timeout.ms", int(100), "10000",
        "How long the event loop of a shard with work may stall before `/healthz` fails and the broker's heartbeats stop."),
    broker("spool.log.level", AnyCase(&["error", "warn", "info", "debug"]), "info", "The lowest severity that the broker logs."),
    broker("spool.log.format", AnyCase(&["text", "json"]), "text", "Whether each line of that log is text or a JSON object."),

    inherited("log.segment.bytes", "segment.bytes", int(1024), "1073741824", "The size at which a segment is rolled."),
    inherited("log.roll.ms", "segment.ms", long(1), WEEK_MS, "The age at which a segment is rolled."),
    fallback("log.roll.hours", "log.roll.ms", HOUR_MS, int(1), "`log.roll.ms` in hours, if that is unset."),
    inherited("log.roll.jitter.ms", "segment.jitter.ms", long(0), "0",
        "The most that is taken off a segment's age limit, so that partitions do not all roll at once."),
    fallback("log.roll.jitter.hours", "log.roll.jitter.ms", HOUR_MS, int(0),
        "`log.roll.jitter.ms` in hours, if that is unset."),
    inherited("log.index.size.max.bytes", "segment.index.bytes", int(4), "10485760",
        "The index size at which a segment is rolled."),
    inherited("log.index.interval.bytes", "index.interval.bytes", int(0), "4096",
        "The bytes of records between two index entries."),
    inherited("spool.sync", "spool.sync", AnyCase(&["acks-all", "background"]), "acks-all",
        "`acks-all`: a write with `acks=all` is [synced](faults.md) on every in-sync replica before its reply, and any \
         other within a second. `background`: writing out is left to the kernel, as in Kafka."),
    inherited("log.flush.interval.messages", "flush.messages", long(1), NEVER,
        "A partition is also synced after this many records. With 1, `acks=1` waits for the sync too."),
    inherited("log.flush.interval.ms", "flush.ms", long(0), NEVER, "The longest that a record stays unsynced, if `spool.sync` allows longer."),
    fallback("log.flush.scheduler.interval.ms", "log.flush.interval.ms", 1, long(0),
        "Stands in for `log.flush.interval.ms`, if that is unset."),
    inherited("log.retention.ms", "retention.ms", long(-1), WEEK_MS,
        "A segment is deleted once its newest record is this old. -1: never."),
    fallback("log.retention.minutes", "log.retention.ms", MINUTE_MS, int(-1),
        "`log.retention.ms` in minutes, if that is unset."),
    fallback("log.retention.hours", "log.retention.ms", HOUR_MS, int(-1),
        "`log.retention.ms` in hours, if that and `log.retention.minutes` are unset."),
    inherited("log.retention.bytes", "retention.bytes", long(i64::MIN), "-1",
        "A partition's oldest segment is deleted while the rest hold this much. Negative: no limit."),
    inherited("log.segment.delete.delay.ms", "file.delete.delay.ms", long(0), "60000",
        "How long a deleted segment's files stay on disk, as `*.deleted`."),
    inherited("log.cleanup.policy", "cleanup.policy", AnyOf(&["compact", "delete"]), "delete",
        "`delete` turns retention on. `compact` turns [compaction](compaction.md) on, and makes keys compulsory."),
    inherited("message.max.bytes", "max.message.bytes", int(0), "1048588", "The largest record batch, both as it is sent and as `compression.type` makes it."),
    inherited("min.insync.replicas", "min.insync.replicas", int(1), "1",
        "The fewest in-sync replicas for `acks=all`. As in Kafka it counts as no more than the partition's replicas. \
         Unset: 2 for a partition with three replicas or more, and otherwise 1."),
    inherited("unclean.leader.election.enable", "unclean.leader.election.enable", Bool, "false",
        "Whether a replica that lacks committed records may lead when no other can. **They are then lost.**"),
    of_topic("leader.replication.throttled.replicas", Replicas, "", "The replicas that `leader.replication.throttled.rate` applies to."),
    of_topic("follower.replication.throttled.replicas", Replicas, "", "The replicas that `follower.replication.throttled.rate` applies to."),
    inherited("log.message.timestamp.type", "message.timestamp.type", OneOf(&["CreateTime", "LogAppendTime"]),
        "CreateTime", "Whether records carry the producer's time or the broker's."),
    inherited("log.message.timestamp.before.max.ms", "message.timestamp.before.max.ms", long(0), NEVER,
        "How far a producer's timestamp may lie behind the broker's clock."),
    inherited("log.message.timestamp.after.max.ms", "message.timestamp.after.max.ms", long(0), "3600000",
        "How far a producer's timestamp may lie ahead of the broker's clock."),
    inherited("compression.type", "compression.type",
        OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]), "producer",
        "The codec that batches are stored in. `producer` stores them as they were sent."),
    inherited("compression.gzip.level", "compression.gzip.level", between(-1, 9), "-1",
        "The level with which `compression.type=gzip` compresses. -1 is 6."),
    inherited("compression.zstd.level", "compression.zstd.level", between(-131_072, 22), "3",
        "The level with which `compression.type=zstd` compresses."),
    inherited("log.cleaner.delete.retention.ms", "delete.retention.ms", long(0), "86400000",
        "How long a tombstone stays after compaction has first passed it."),
    inherited("log.cleaner.min.compaction.lag.ms", "min.compaction.lag.ms", long(0), "0",
        "A segment is not compacted until its newest record is this old."),
    inherited("log.cleaner.max.compaction.lag.ms", "max.compaction.lag.ms", long(1), NEVER,
        "A segment whose first batch is this old is rolled and compacted, whatever the dirty ratio."),
    inherited("log.cleaner.min.cleanable.ratio", "min.cleanable.dirty.ratio", Ratio, "0.5",
        "A log is compacted once more than this share of its cleanable bytes is new since the last time."),

    unused("compression.lz4.level", "compression.lz4.level", between(1, 17), "9",
        "spool's lz4 library has one level, which is the fast one"),
    unused("max.decompressed.message.bytes", "max.decompressed.message.bytes", between(1, 2_147_483_639), "2147483639",
        "it does not apply, since a batch may always expand to 128 MiB"),
    unused("log.preallocate", "preallocate", Bool, "false", "it does not apply, since a segment is as long as its records"),
    unused("log.local.retention.bytes", "local.retention.bytes", long(-2), "-2", TIERING),
    unused("log.local.retention.ms", "local.retention.ms", long(-2), "-2", TIERING),
    unused("log.remote.copy.lag.bytes", "remote.copy.lag.bytes", long(-1), "-1", TIERING),
    unused("log.remote.copy.lag.ms", "remote.copy.lag.ms", long(-1), "0", TIERING),
    unused_topic("remote.log.copy.disable", Bool, "false", TIERING),
    unused_topic("remote.log.delete.on.disable", Bool, "false", TIERING),
    unused_topic("remote.storage.enable", Bool, "false", TIERING),
    unused_topic("errors.deadletterqueue.group.enable", Bool, "false", "spool lacks share groups"),
    Setting { default: None, ..unused_topic("internal.segment.bytes", int(1), "",
        "it does not apply, since segment.bytes itself may be as small as 1024") },
];
