#!/usr/bin/env bash
# One broker and a real OpenID provider: whose tokens log in, and that clients outlast their sessions.
set -euo pipefail
# shellcheck source=scripts/security/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

read -r port controller_port provider_port foreign_port < <("$launcher" ports 4)
address=127.0.0.1:$port
sasl=("bootstrap.servers=$address" security.protocol=SASL_SSL trust:ours)
provider=http://127.0.0.1:$provider_port
foreign=http://127.0.0.1:$foreign_port
secret=s3cret-of-a-client
oauth=org.apache.kafka.common.security.oauthbearer
# Java fetches only from addresses that it is told to.
export JAVA_TOOL_OPTIONS=-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls=$provider/jwks,$provider/token,$foreign/token

# start_provider PORT
start_provider() {
    : >"$work/provider-$1.log"
    node "$root/target/clients/openid/server.js" "$1" "$secret" &>"$work/provider-$1.log" &
    broker_pid=$! wait_for "the OpenID provider" grep -qx ready "$work/provider-$1.log"
}

start() {
    cat >"$work/server.properties" <<PROPERTIES
process.roles=broker,controller
node.id=1
log.dirs=$work/data
controller.quorum.voters=1@127.0.0.1:$controller_port
controller.listener.names=CONTROLLER
inter.broker.listener.name=SASL
listeners=SASL://$address,CONTROLLER://127.0.0.1:$controller_port
listener.security.protocol.map=SASL:SASL_SSL,CONTROLLER:SSL
ssl.keystore.type=PEM
ssl.keystore.location=$keys/broker.pem
ssl.truststore.type=PEM
ssl.truststore.location=$keys/ours.crt
listener.name.controller.ssl.client.auth=required
sasl.enabled.mechanisms=OAUTHBEARER,PLAIN,SCRAM-SHA-256
sasl.mechanism.inter.broker.protocol=PLAIN
listener.name.sasl.plain.sasl.jaas.config=$(jaas PLAIN "username=admin password=\"$password\" user_admin=\"$password\"")
listener.name.sasl.scram-sha-256.sasl.jaas.config=$(jaas SCRAM '')
listener.name.sasl.scram-sha-256.connections.max.reauth.ms=2000
listener.name.sasl.oauthbearer.sasl.jaas.config=$oauth.OAuthBearerLoginModule required;
listener.name.sasl.oauthbearer.sasl.server.callback.handler.class=$oauth.OAuthBearerValidatorCallbackHandler
sasl.oauthbearer.jwks.endpoint.url=$provider/jwks
sasl.oauthbearer.expected.issuer=$provider
sasl.oauthbearer.expected.audience=spool
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:admin;User:CN=broker;User:app;User:brief;User:billing;User:alice
group.initial.rebalance.delay.ms=0
offsets.topic.num.partitions=2
offsets.topic.replication.factor=1
PROPERTIES
    properties spool "${sasl[@]}" login:PLAIN:admin >"$work/admin.properties"
    launch "$work/server.properties" spool.metrics.listener=127.0.0.1:0 &>"$work/broker.log" &
    broker_pid=$!
    wait_for "the broker to start" quietly admin users create alice <<<"$password"
}

# with_token CLIENT NAME PROVIDER ID SECRET [WORD...]
with_token() {
    local own=("sasl.login.callback.handler.class=$oauth.OAuthBearerLoginCallbackHandler"
        "sasl.jaas.config=$oauth.OAuthBearerLoginModule required clientId=$4 clientSecret=\"$5\" scope=records extension_pool=p;")
    # By default Java may renew a token only as its session ends.
    [[ $1 != java ]] || own+=(sasl.login.refresh.window.factor=0.5)
    [[ $1 != librdkafka ]] || own=(sasl.oauthbearer.method=oidc "sasl.oauthbearer.client.id=$4"
        "sasl.oauthbearer.client.secret=$5" sasl.oauthbearer.scope=records sasl.oauthbearer.extensions=pool=p)
    prepare "$1" "$2" "${sasl[@]}" sasl.mechanism=OAUTHBEARER "sasl.oauthbearer.token.endpoint.url=$3/token" "${own[@]}" "${@:6}"
}

declare -A expected=(
    [token]=^ok [new-key]=^ok [brief-token]=^ok [brief-session]=^ok [brief-session-without-idempotence]=^ok
    [other-audience]=invalid_token [other-provider]=invalid_token [wrong-secret]='invalid_client|401'
    [no-acl]='TopicAuthorizationException|Topic authorization failed|do not allow this user Write on topic'
)

# check CLIENT NAME...
check() {
    local name outcome
    attempt "$@" >"$work/$1/outcomes"
    for name in "${@:2}"; do
        read -r outcome || fail "$1 has not finished $name"
        expect_match "$1, $name" "${expected[$name]}" "$outcome"
    done <"$work/$1/outcomes"
}

check_clients() {
    local client topic name steady=(test.records=4000 test.seconds=9)
    local quick=(token other-audience other-provider wrong-secret no-acl)
    for client in spool librdkafka java; do
        with_token "$client" token "$provider" app "$secret"
        with_token "$client" other-audience "$provider" billing "$secret"
        with_token "$client" other-provider "$foreign" app "$secret"
        with_token "$client" wrong-secret "$provider" app wrong
        with_token "$client" no-acl "$provider" guest "$secret"
        with_token "$client" brief-token "$provider" brief "$secret" "${steady[@]}"
        prepare "$client" brief-session "${sasl[@]}" login:SCRAM-SHA-256:alice "${steady[@]}"
    done
    # That is librdkafka's default. Idempotence would hide a record that Java sends twice.
    prepare java brief-session-without-idempotence "${sasl[@]}" login:SCRAM-SHA-256:alice "${steady[@]}" \
        enable.idempotence=false max.in.flight.requests.per.connection=1
    check spool "${quick[@]}"
    check librdkafka brief-token brief-session "${quick[@]}"
    check java brief-token brief-session brief-session-without-idempotence "${quick[@]}"
    for name in {librdkafka,java}-brief-{token,session} java-brief-session-without-idempotence; do
        topic=t-$name
        expect "$topic has each record once" "$(seq -f %01000.0f 0 3999)" "$(admin consume "$topic" --from-beginning --exit-at-end)"
    done
}

metric() {
    python3 -c 'import sys, urllib.request as web
print(web.build_opener(web.ProxyHandler({})).open(sys.argv[1]).read().decode())' \
        "http://$(awk '/^metrics on / { print $3 }' "$work/broker.log")/metrics" | awk -v name="$1" '$1 == name { print $2 }'
}

# Kafka refuses the first token of a key that it has yet to fetch.
check_new_key() {
    kill "$provider_pid"
    wait "$provider_pid" || true
    start_provider "$provider_port"
    provider_pid=$!
    with_token librdkafka new-key "$provider" app "$secret"
    check librdkafka new-key
}

authority ours
certificate broker ours ec /CN=broker
start_provider "$foreign_port"
foreign_pid=$!
start_provider "$provider_port"
provider_pid=$!
start
check_clients
if [[ $broker != --kafka ]]; then
    renewed=$(metric spool_reauthentications_total)
    ((renewed >= 10)) || fail "the clients have logged in again only $renewed times"
    echo "ok: the clients have logged in again $renewed times, and $(metric spool_sessions_expired_total) were too late"
    check_new_key
fi
stop_broker
kill "$provider_pid" "$foreign_pid"
wait
expect "the broker's log has no secret and no token" 0 "$(grep -cE 's3cret|eyJ' "$work/broker.log")"
