#!/usr/bin/env bash
# One broker with a listener of each kind: who gets in, who is refused, and who is slowed down.
set -euo pipefail
# shellcheck source=scripts/security/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

read -r tls_port mutual_port sasl_port clear_port brief_port controller_port < <("$launcher" ports 6)
address=127.0.0.1:$sasl_port
tls=("bootstrap.servers=127.0.0.1:$tls_port" security.protocol=SSL)
mutual=("bootstrap.servers=127.0.0.1:$mutual_port" security.protocol=SSL trust:ours)
sasl=("bootstrap.servers=$address" security.protocol=SASL_SSL trust:ours)
clear=("bootstrap.servers=127.0.0.1:$clear_port" security.protocol=SASL_PLAINTEXT)
brief=("bootstrap.servers=127.0.0.1:$brief_port" security.protocol=SASL_SSL trust:ours)

make_keys() {
    authority ours
    authority foreign
    certificate broker ours ec /CN=broker
    certificate migrated ours rsa /CN=migrated
    certificate rsa ours rsa /O=Shop/CN=rsa
    certificate ec ours ec /O=Shop/CN=ec
    certificate stranger foreign ec /O=Shop/CN=ec
    certificate sealed ours rsa /O=Shop/CN=rsa -v2 aes256
    # Java 17 opens only the older kind of encrypted key.
    certificate sealed-for-java ours rsa /O=Shop/CN=rsa -v1 PBE-SHA1-3DES
    certificate sealed-broker ours rsa /CN=broker -v1 PBE-SHA1-3DES
    # Without extensions it is of X.509 version 1.
    certificate v1 ours rsa /OU=Apps/CN=rsa
    quietly openssl x509 -req -in "$keys/v1.csr" -CA "$keys/ours.crt" -CAkey "$keys/ours.key" -days 2 -out "$keys/v1.crt"
    cat "$keys/v1.key" "$keys/v1.crt" >"$keys/v1.pem"
}

# The broker's serve the listener TLS and sign for the clients of MUTUAL. The client's has keytool's own EC key.
make_stores() {
    local keytool=(quietly keytool -J-XX:TieredStopAtLevel=1 -noprompt)
    quietly openssl pkcs12 -export -in "$keys/migrated.pem" -certfile "$keys/ours.crt" -name broker \
        -out "$keys/old.p12" -passout pass:changeit
    "${keytool[@]}" -importkeystore -srckeystore "$keys/old.p12" -srcstorepass changeit -alias broker \
        -destkeystore "$keys/keystore.jks" -deststoretype JKS -deststorepass changeit -destkeypass another
    "${keytool[@]}" -importcert -file "$keys/ours.crt" -keystore "$keys/truststore.jks" -storetype JKS -storepass changeit
    keytool+=(-keystore "$keys/client.p12" -storepass changeit)
    "${keytool[@]}" -genkeypair -keyalg EC -dname CN=ec,O=Shop
    "${keytool[@]}" -certreq -file "$keys/client.csr"
    quietly openssl x509 -req -in "$keys/client.csr" -CA "$keys/ours.crt" -CAkey "$keys/ours.key" -days 2 -out "$keys/client.crt"
    cat "$keys/ours.crt" >>"$keys/client.crt"
    "${keytool[@]}" -importcert -file "$keys/client.crt"
}

write_settings() {
    local listener mechanism
    cat <<PROPERTIES
process.roles=broker,controller
node.id=1
log.dirs=$work/data
controller.quorum.voters=1@127.0.0.1:$controller_port
controller.listener.names=CONTROLLER
inter.broker.listener.name=MUTUAL
listeners=SASL://$address,TLS://127.0.0.1:$tls_port,MUTUAL://127.0.0.1:$mutual_port,CLEAR://127.0.0.1:$clear_port,\\
  BRIEF://127.0.0.1:$brief_port,CONTROLLER://127.0.0.1:$controller_port
listener.security.protocol.map=SASL:SASL_SSL,TLS:SSL,MUTUAL:SSL,CLEAR:SASL_PLAINTEXT,BRIEF:SASL_SSL,CONTROLLER:SSL
ssl.keystore.type=PEM
ssl.keystore.location=$keys/broker.pem
ssl.truststore.location=$keys/truststore.jks
ssl.truststore.password=changeit
listener.name.mutual.ssl.client.auth=required
listener.name.controller.ssl.client.auth=required
listener.name.tls.ssl.keystore.type=JKS
listener.name.tls.ssl.keystore.location=$keys/keystore.jks
listener.name.tls.ssl.keystore.password=changeit
listener.name.tls.ssl.key.password=another
listener.name.mutual.ssl.principal.mapping.rules=RULE:^CN=([\\\\w-.]+),OU=Apps$/CN=\$1,O=Shop/,DEFAULT
listener.name.sasl.ssl.keystore.location=$keys/sealed-broker.pem
listener.name.sasl.ssl.key.password=$password
listener.name.brief.scram-sha-256.connections.max.reauth.ms=1000
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:admin;User:CN=broker
quota.window.num=2
group.initial.rebalance.delay.ms=0
offsets.topic.num.partitions=2
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=2
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
PROPERTIES
    for listener in sasl clear brief; do
        echo "listener.name.$listener.plain.sasl.jaas.config=$(jaas PLAIN "user_admin=\"$password\" user_pat=\"$password\"")"
        for mechanism in scram-sha-256 scram-sha-512; do
            echo "listener.name.$listener.$mechanism.sasl.jaas.config=$(jaas SCRAM '')"
        done
    done
}

start() {
    write_settings >"$work/server.properties"
    properties spool "${sasl[@]}" login:PLAIN:admin >"$work/admin.properties"
    launch "$work/server.properties" &>"$work/broker.log" &
    broker_pid=$!
    wait_for "the broker to start" quietly admin acls list
}

# java_tool CLASS [ARG...]
java_tool() {
    tool "$@" --command-config "$work/admin.properties"
}

# shows REGEX ARG...: Kafka answers before a change has taken effect.
shows() {
    grep -qE -- "$1" <<<"$(admin "${@:2}" 2>>"$work/tools.log")"
}

# The two sets of tools each make a part of what the clients then need, and read what the other has made.
administer() {
    local user prefixed=(--resource-pattern-type prefixed)
    java_tool ConfigCommand --alter --entity-type users --entity-name alice \
        --add-config "SCRAM-SHA-256=[iterations=8192,password=$password]" >/dev/null
    wait_for "ConfigCommand's user" shows '^alice +SCRAM-SHA-256 +8192' users describe
    admin users alter alice --mechanism SCRAM-SHA-512 <<<"$password" &>/dev/null
    for user in nobody writer slow-java slow-librdkafka; do
        admin users create "$user" <<<"$password" >/dev/null
    done
    java_tool ConfigCommand --alter --user slow-java \
        --add-config producer_byte_rate=200000,consumer_byte_rate=200000 >/dev/null
    admin configs alter --user slow-librdkafka --add-config producer_byte_rate=200kB,consumer_byte_rate=200kB >/dev/null
    wait_for "ConfigCommand's quota" shows '^user=slow-java +producer_byte_rate .* 200000$' configs describe --entity-type users

    java_tool AclCommand --add --producer --consumer --topic t- --group g- "${prefixed[@]}" --allow-principal User:alice \
        --allow-principal User:CN=rsa,O=Shop --allow-principal User:nobody >/dev/null
    admin acls add --producer --consumer --topic t- --group g- "${prefixed[@]}" --allow-principal User:CN=ec,O=Shop \
        --allow-principal=User:{pat,ANONYMOUS,slow-java,slow-librdkafka} >/dev/null
    admin acls add --allow-principal User:writer --operation Create,Write,Read --topic t- "${prefixed[@]}" >/dev/null
    java_tool AclCommand --remove --force --producer --consumer --topic t- --group g- "${prefixed[@]}" \
        --allow-principal User:nobody >/dev/null

    java_tool AclCommand --add --deny-principal User:alice --deny-host 192.0.2.0/24 --topic far >/dev/null
    admin acls add --deny-principal User:bob --deny-host 2001:db8::/32 --topic far >/dev/null
    java_tool ConfigCommand --alter --ip 192.0.2.1 --add-config connection_creation_rate=3 >/dev/null
    wait_for "ConfigCommand's quota of an address" shows '^ip=192.0.2.1 +connection_creation_rate .* 3$' configs describe --entity-type ips
    expect_match "spool acls removes AclCommand's subnet" 192.0.2.0/24 \
        "$(admin acls remove --force --deny-principal User:alice --deny-host 192.0.2.0/24 --topic far)"
    admin configs alter --user slow-java --add-config request_percentage=150.5,controller_mutation_rate=20 >/dev/null

    local listed described
    listed=$(java_tool AclCommand --list --topic t-any --resource-pattern-type match)
    expect_match "AclCommand lists what spool acls has added" 'principal=User:writer, host=\*, operation=WRITE, permissionType=ALLOW' "$listed"
    expect "and not what it has removed" 0 "$(grep -c User:nobody <<<"$listed")"
    expect "spool acls lists what AclCommand has added" $'Topic Read\nTopic Write\nTopic Create\nTopic Describe\nGroup Read' \
        "$(admin acls list --principal User:alice | awk 'NR > 1 { print $1, $6 }')"
    described=$(java_tool ConfigCommand --describe --entity-type users)
    expect_match "ConfigCommand describes users" "'alice' are .*SCRAM-SHA-256=iterations=8192" "$described"
    expect_match "with each mechanism" "'alice' are .*SCRAM-SHA-512=iterations=4096" "$described"
    expect_match "and quotas" "'slow-librdkafka' are .*producer_byte_rate=200000" "$described"
    expect_match "of request time too" "'slow-java' are .*request_percentage=150.5" "$described"
}

names=()
declare -A expected
# The ways in which the four clients say each thing.
admitted='^ok'
bad_login='SaslAuthenticationException|SASL authentication error|cannot connect to .*Authentication failed'
bad_broker='SslAuthenticationException|certificate verify failed|UnknownIssuer'
bad_client='SslAuthenticationException|alert (unknown ca|bad certificate|certificate (required|unknown))|refused this one.s certificate'
no_topic='TopicAuthorizationException|Topic authorization failed|do not allow this user Write on topic'
no_group='GroupAuthorizationException|Group authorization failed|do not allow this user Read on group'

# plan NAME EXPECTED WORD...
plan() {
    local client
    names+=("$1")
    expected[$1]=$2
    for client in java librdkafka kcat spool; do
        prepare "$client" "$1" "${@:3}"
    done
}

check_clients() {
    local client name outcome mechanism
    plan tls "$admitted" "${tls[@]}" trust:ours
    for name in rsa ec sealed v1; do
        plan "mutual-$name" "$admitted" "${mutual[@]}" "key:$name"
    done
    prepare java mutual-sealed "${mutual[@]}" key:sealed-for-java
    plan mutual-stores "$admitted" "${mutual[@]}" key:ec
    for client in java spool; do
        prepare "$client" mutual-stores "${mutual[@]:0:2}" "ssl.truststore.location=$keys/truststore.jks" \
            "ssl.keystore.location=$keys/client.p12" ssl.keystore.password=changeit
    done
    plan PLAIN "$admitted" "${sasl[@]}" login:PLAIN:pat
    plan PLAIN-wrong-password "$bad_login" "${sasl[@]}" login:PLAIN:pat:wrong
    for mechanism in SCRAM-SHA-256 SCRAM-SHA-512; do
        plan "$mechanism" "$admitted" "${sasl[@]}" "login:$mechanism:alice"
        plan "$mechanism-wrong-password" "$bad_login" "${sasl[@]}" "login:$mechanism:alice:wrong"
    done
    plan SCRAM-without-tls "$admitted" "${clear[@]}" login:SCRAM-SHA-512:alice
    plan unknown-user "$bad_login" "${clear[@]}" login:SCRAM-SHA-256:mallory
    plan untrusted-broker "$bad_broker" "${tls[@]}" trust:foreign
    plan untrusted-client "$bad_client" "${mutual[@]}" key:stranger
    plan no-certificate "$bad_client" "${mutual[@]}"
    plan no-acl-for-the-topic "$no_topic" "${sasl[@]}" login:SCRAM-SHA-256:nobody
    plan no-acl-for-the-group "$no_group" "${sasl[@]}" login:SCRAM-SHA-256:writer
    for client in spool kcat librdkafka java; do
        attempt "$client" "${names[@]}" >"$work/outcomes"
        for name in "${names[@]}"; do
            read -r outcome || fail "$client has not finished $name"
            expect_match "$client, $name" "${expected[$name]}" "$outcome"
        done <"$work/outcomes"
    done
    expect "no refused client has written" "" "$(admin topics list | grep -E 'wrong|unknown|untrusted|no-cert|the-topic' || true)"
}

# 1 MB at 200 kB/s, less a burst of two seconds and the requests in flight, takes two seconds at the least.
check_quota() {
    local word wrote write_throttle read read_throttle
    read -r word wrote write_throttle read read_throttle <<<"$2"
    if [[ $word != ok ]] || ((wrote < 2000 || read < 2000 || write_throttle == 0 || read_throttle == 0)); then
        fail "$1 is not held to its quotas: $2"
    fi
    echo "ok: at 200 kB/s $1 writes 1 MB in $wrote ms, and reads it in $read ms"
}

# The second attempt of each outlasts its login.
check_quotas_and_sessions() {
    local client running=()
    for client in java librdkafka; do
        prepare "$client" slow "${sasl[@]}" "login:SCRAM-SHA-256:slow-$client" test.records=1000
        prepare "$client" brief "${brief[@]}" login:SCRAM-SHA-256:alice "test.gate=$work/$client/gate"
        attempt "$client" slow brief >"$work/$client/outcomes" &
        running+=($!)
    done
    wait_for "the clients to log in" test -f "$work/java/gate" -a -f "$work/librdkafka/gate"
    sleep 1.5
    rm "$work"/{java,librdkafka}/gate
    wait "${running[@]}"
    for client in java librdkafka; do
        check_quota "$client" "$(head -n 1 "$work/$client/outcomes")"
        expect_match "$client goes on when its login runs out" ^ok "$(tail -n 1 "$work/$client/outcomes")"
    done
}

check_load() {
    local load
    for load in end-to-end transactions; do
        quietly admin bench "$load" --bootstrap-server "$address" --batch-records 100 --warmup 0 --duration 2s \
            --max-disk 2GiB -o "$work/load.json" || fail "spool bench $load"
        echo "ok: spool bench $load"
    done
}

make_keys
make_stores
start
administer
check_clients
check_quotas_and_sessions
check_load
stop_broker
expect "the broker's log has no password" 0 "$(grep -c s3cret "$work/broker.log")"
