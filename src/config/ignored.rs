//! Broker settings of Kafka 0.8 to 4 that spool ignores, and why. Their values are never read.

use super::table::TIERING;

pub(super) struct Family {
    /// Says either that the settings do not apply, or what spool lacks.
    pub reason: &'static str,
    /// Separated by spaces. A trailing `*` stands for any ending.
    names: &'static str,
}

impl Family {
    pub(super) fn patterns(&self) -> impl Iterator<Item = &'static str> {
        self.names.split_whitespace()
    }
}

/// Why `name` is ignored, if it is one of Kafka's.
pub(super) fn reason(name: &str) -> Option<&'static str> {
    let matches = |pattern: &str| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => pattern == name,
    };
    FAMILIES.iter().find(|family| family.patterns().any(matches)).map(|family| family.reason)
}

/// The names that are spelt out, to suggest for a misspelt one.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().flat_map(Family::patterns).filter(|pattern| !pattern.ends_with('*'))
}

/// Whether `key` looks like a setting's name, and so is safe to repeat.
pub(super) fn is_plain_name(key: &str) -> bool {
    key.len() <= 120
        && key.contains('.')
        && key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-'))
}

pub(super) static FAMILIES: &[Family] = &[
    Family {
        reason: "it does not apply, since spool runs one thread for each core (spool.cores)",
        names: "num.network.threads num.io.threads background.threads num.replica.fetchers",
    },
    Family {
        reason: "it does not apply, since spool needs no ZooKeeper",
        names: "zookeeper.connect zookeeper.* broker.id.generation.enable reserved.broker.max.id \
                controller.message.queue.size controller.socket.timeout.ms control.plane.listener.name",
    },
    Family {
        reason: "it does not apply, since spool.memory.bytes bounds the requests that wait",
        names: "queued.max.requests queued.max.request.bytes fetch.purgatory.purge.interval.requests \
                producer.purgatory.purge.interval.requests delete.records.purgatory.purge.interval.requests",
    },
    Family {
        reason: "it does not apply, since spool has no JVM (metrics are at spool.metrics.listener)",
        names: "metric.reporters metrics.num.samples metrics.recording.level metrics.sample.window.ms \
                metrics.jmx.* kafka.metrics.* kafka.csv.metrics.* auto.include.jmx.reporter security.providers",
    },
    Family {
        reason: "it does not apply, since spool has one record format and one protocol version",
        names: "inter.broker.protocol.version log.message.format.version log.message.downconversion.enable \
                unstable.api.versions.enable unstable.feature.versions.enable unstable.metadata.versions.enable",
    },
    Family {
        reason: "it does not apply, since log.message.timestamp.before.max.ms and .after.max.ms replace it",
        names: "log.message.timestamp.difference.max.ms",
    },
    Family {
        reason: "it does not apply, since spool schedules its own housekeeping",
        names: "log.flush.offset.checkpoint.interval.ms log.flush.start.offset.checkpoint.interval.ms \
                log.initial.task.delay.ms log.cleanup.interval.mins log.delete.delay.ms \
                producer.id.expiration.check.interval.ms",
    },
    Family {
        reason: "it does not apply, since spool keeps its metadata log in the data directory, in its own format",
        names: "metadata.log.dir metadata.log.* metadata.max.* internal.metadata.* controller.performance.*",
    },
    Family {
        reason: "it does not apply, since each topic has settings of its own",
        names: "log.segment.bytes.per.topic log.roll.hours.per.topic log.retention.hours.per.topic \
                log.retention.bytes.per.topic log.flush.interval.ms.per.topic",
    },
    Family {
        reason: "it does not apply, since spool paces its own retries, and waits for its cluster without a limit",
        names: "controlled.shutdown.* initial.broker.registration.timeout.ms controller.quorum.append.linger.ms \
                controller.quorum.election.* controller.quorum.fetch.* controller.quorum.request.timeout.ms \
                controller.quorum.retry.backoff.ms early.start.listeners request.timeout.ms \
                socket.connection.setup.* server.max.startup.time.ms",
    },
    Family {
        reason: "it does not apply, since a leader is elected as soon as one may be, and every preferred one counts",
        names: "unclean.leader.election.interval.ms leader.imbalance.*",
    },
    Family {
        reason: "it does not apply, since replication runs on the shards, and over inter.broker.listener.name",
        names: "replica.*",
    },
    Family {
        reason: "spool lacks share and streams groups",
        names: "group.share.* group.streams.* share.* errors.deadletterqueue.*",
    },
    Family {
        reason: "it does not apply, since a group's own core coordinates it, in both protocols and without delay",
        names: "group.coordinator.* group.consumer.regex.refresh.interval.ms offsets.commit.* \
                offsets.load.buffer.size offsets.topic.compression.codec",
    },
    Family {
        reason: "it does not apply, since each transaction has a timer of its own, each write is verified, and the \
                 coordinator paces its own retries",
        names: "transaction.abort.timed.out.transaction.cleanup.interval.ms transaction.partition.verification.enable \
                transaction.state.log.load.buffer.size add.partitions.to.txn.*",
    },
    Family { reason: "spool lacks two-phase commit", names: "transaction.two.phase.commit.enable" },
    Family {
        reason: "it does not apply, since compaction sizes its own buffers (log.cleaner.dedupe.buffer.size bounds its keys)",
        names: "log.cleaner.io.buffer.size log.cleaner.io.buffer.load.factor",
    },
    Family {
        reason: TIERING,
        names: "remote.* rsm.config.* rlmm.config.* follower.fetch.last.tiered.offset.enable",
    },
    Family {
        reason: "it does not apply, since passwords are given only at start, and never stored",
        names: "password.encoder.*",
    },
    Family {
        reason: "it does not apply, since TLS comes from rustls (any choice but Java's own stops the start)",
        names: "ssl.provider ssl.keymanager.algorithm ssl.trustmanager.algorithm ssl.engine.factory.class \
                ssl.secure.random.implementation",
    },
    Family {
        reason: "it does not apply, since only plug-ins read a token's scopes, and ACLs go by its user",
        names: "sasl.oauthbearer.scope.claim.name",
    },
    Family {
        reason: "it does not apply, since spool renews a token after half of its life, and paces its own retries",
        names: "sasl.login.refresh.* sasl.login.retry.*",
    },
    Family {
        reason: "spool lacks Kerberos, delegation tokens, signed assertions and plug-ins for logins",
        names: "sasl.kerberos.* delegation.token.* sasl.oauthbearer.assertion.* sasl.login.class \
                sasl.client.callback.handler.class principal.builder.class",
    },
    Family {
        reason: "spool lacks policy plug-ins",
        names: "create.topic.policy.class.name alter.config.policy.class.name",
    },
    Family {
        reason: "spool lacks it for single listeners, which have their own TLS, SASL and limits on connections",
        names: "listener.name.*",
    },
    Family {
        reason: "spool has Kafka's quotas on entities, and neither plug-ins for them nor windows for replication",
        names: "quota.producer.* quota.consumer.* client.quota.* replication.quota.*",
    },
    Family {
        reason: "spool neither moves partitions between data directories nor takes one out of service",
        names: "cordoned.log.dirs log.dir.failure.timeout.ms num.replica.alter.log.dirs.threads alter.log.dirs.*",
    },
    Family { reason: "spool lacks the requests that it limits", names: "telemetry.max.bytes" },
    Family {
        reason: "it does not apply, since it belongs to Confluent's distribution",
        names: "confluent.*",
    },
];
