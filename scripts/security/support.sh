# shellcheck shell=bash
# What the checks in this folder share: certificates, the properties of each client, and attempts.
#
# An attempt is a file of a client's properties. The client writes test.records numbered records of 1000 bytes to
# test.topic, in one transaction if it has a transactional.id, and reads them back in its group. Halfway through
# the writing it makes the file test.gate, if that is set, and waits until it is gone. With test.seconds it spreads
# the writing over that long, and has the producer's defaults. It prints one line: its
# error, or "ok" and, for the writing and then the reading, the milliseconds taken and the longest throttle time.

# shellcheck source=scripts/kafka-tools/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/../kafka-tools/support.sh"

spool=$broker
[[ $broker != --kafka ]] || spool=${CARGO_TARGET_DIR:-$root/target}/debug/spool
spool=$(realpath "$(command -v "$spool")")
keys=$work/keys
# It has what SCRAM, JAAS and properties files each treat specially.
password='s3cret, =:#'
mkdir -p "$keys" "$work"/{java,librdkafka,kcat,spool}

quietly() {
    "$@" >>"$work/tools.log" 2>&1
}

# authority NAME
authority() {
    quietly openssl req -x509 -newkey rsa:2048 -nodes -keyout "$keys/$1.key" -out "$keys/$1.crt" -subj "/CN=$1" -days 2
}

# certificate NAME AUTHORITY rsa|ec SUBJECT [FLAG...]: NAME.key, NAME.crt, and both in NAME.pem. The flags are
# for `openssl pkcs8`, which then encrypts the key.
certificate() {
    local stem=$keys/$1 algorithm=(rsa:2048)
    [[ $3 == rsa ]] || algorithm=(ec -pkeyopt ec_paramgen_curve:P-256)
    quietly openssl req -newkey "${algorithm[@]}" -nodes -keyout "$stem.key" -out "$stem.csr" -subj "$4"
    quietly openssl x509 -req -in "$stem.csr" -CA "$keys/$2.crt" -CAkey "$keys/$2.key" -CAcreateserial -days 2 \
        -out "$stem.crt" -extfile <(echo subjectAltName=IP:127.0.0.1)
    if (($# > 4)); then
        quietly openssl pkcs8 -topk8 -in "$stem.key" -out "$stem.sealed" -passout "pass:$password" "${@:5}"
        mv "$stem.sealed" "$stem.key"
    fi
    cat "$stem.key" "$stem.crt" >"$stem.pem"
}

# jaas MECHANISM OPTIONS
jaas() {
    local module=scram.ScramLoginModule
    [[ $1 != PLAIN ]] || module=plain.PlainLoginModule
    echo "org.apache.kafka.common.security.$module required $2;"
}

# properties CLIENT WORD...: each word is trust:AUTHORITY, key:NAME, login:MECHANISM:USER[:PASSWORD] or a property.
properties() {
    local word kind name user secret is_java=
    [[ $1 == kcat || $1 == librdkafka ]] || is_java=java
    for word in "${@:2}"; do
        IFS=: read -r kind name user secret <<<"$word"
        case $kind-$is_java in
            trust-java) printf '%s\n' ssl.truststore.type=PEM "ssl.truststore.location=$keys/$name.crt" ;;
            trust-) echo "ssl.ca.location=$keys/$name.crt" ;;
            key-java) printf '%s\n' ssl.keystore.type=PEM "ssl.keystore.location=$keys/$name.pem" ;;&
            key-) printf '%s\n' "ssl.key.location=$keys/$name.key" "ssl.certificate.location=$keys/$name.crt" ;;&
            key-*) ! grep -q ENCRYPTED "$keys/$name.key" || echo "ssl.key.password=$password" ;;
            login-java) echo "sasl.jaas.config=$(jaas "$name" "username=\"$user\" password=\"${secret:-$password}\"")" ;;&
            login-) printf '%s\n' "sasl.username=$user" "sasl.password=${secret:-$password}" ;;&
            login-*) echo "sasl.mechanism=$name" ;;
            *) echo "$word" ;;
        esac
    done
}

# prepare CLIENT NAME WORD...: an attempt with the topic t-CLIENT-NAME and the group g-CLIENT-NAME.
prepare() {
    properties "$1" "test.topic=t-$1-$2" "group.id=g-$1-$2" test.records=20 "${@:3}" >"$work/$1/$2"
}

# by_command kcat|spool FILE
by_command() {
    local topic group count own=$2.own writer reader
    read -r topic group count < <(for key in test.topic group.id test.records; do sed -n "s/^$key=//p" "$2" | tail -n 1; done | xargs)
    grep -vE '^(test\.|group\.id)' "$2" >"$own"
    if [[ $1 == kcat ]]; then
        writer=(kcat -F "$own" -P -t "$topic")
        reader=(kcat -F "$own" -X auto.offset.reset=earliest -X fetch.wait.max.ms=50 -c "$count" -G "$group" "$topic")
    else
        writer=("$spool" produce "$topic" --producer.config "$own")
        reader=("$spool" consume "$topic" --group "$group" --from-beginning --max-messages "$count" --consumer.config "$own")
    fi
    seq -f %01000.0f "$count" >"$2.records"
    if timeout 60 "${writer[@]}" <"$2.records" 2>"$2.errors" && timeout 60 "${reader[@]}" >"$2.read" 2>"$2.errors"; then
        cmp "$2.records" "$2.read" 2>&1 && echo ok
    else
        paste -s "$2.errors"
    fi
}

# attempt CLIENT NAME...: prints a line for each.
attempt() {
    local files=("${@:2}") built=$root/target/clients file
    files=("${files[@]/#/$work/$1/}")
    case $1 in
        java)
            timeout 180 "${JAVA_HOME:+$JAVA_HOME/bin/}java" -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xlog:disable \
                -Dorg.slf4j.simpleLogger.defaultLogLevel=error -cp "$built/java/classes:$built/java/current/*" \
                SecureClient "${files[@]}"
            ;;
        librdkafka) timeout 180 "$built/python/bin/python" -B "$root/tests/clients/python/secure_client.py" "${files[@]}" ;;
        *) for file in "${files[@]}"; do by_command "$1" "$file" || true; done ;;
    esac 2>>"$work/tools.log"
}

# admin ARG...: one of spool's commands, as a super user.
admin() {
    timeout 120 "$spool" "$@" --command-config "$work/admin.properties"
}
