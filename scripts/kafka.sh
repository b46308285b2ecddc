#!/usr/bin/env bash
# Runs Apache Kafka, the peer that spool is tested and measured against, or one of its tools.
set -euo pipefail

usage() {
    cat <<'USAGE'
Usage:
  scripts/kafka.sh libs                   print the folder with Kafka's jars
  scripts/kafka.sh format FILE            prepare the log.dirs of a server.properties
  scripts/kafka.sh server FILE [ARG...]   run the broker
  scripts/kafka.sh CLASS [ARG...]         run any class, such as kafka.Kafka; a name that starts with
                                          a capital, or with consumer. or reassign., is looked for
                                          in org.apache.kafka.tools

The first use gets the jars (54 MB) from Maven Central into target/kafka/, and needs mvn.

Environment:
  KAFKA_LIBS       a folder of jars to use instead, such as libs/ of a Kafka release
  KAFKA_VERSION    the release to get [default: 4.4.0]
  KAFKA_HEAP_OPTS  the broker's heap [default: -Xms1g -Xmx1g]
  KAFKA_OPTS       more options for Java
  JAVA_HOME        Java 17 or later [default: java on the PATH]
USAGE
}

die() {
    echo "error: $*" >&2
    exit 1
}

download() {
    local version=$1 libs=$2 work
    command -v mvn >/dev/null || die "mvn is needed to get Kafka; install Maven, or set KAFKA_LIBS"
    mkdir -p "$(dirname "$libs")"
    work=$(mktemp -d "$libs.XXXXXX")
    cat >"$work/pom.xml" <<POM
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>spool</groupId><artifactId>kafka-peer</artifactId><version>1</version>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>$version</version></dependency>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka-tools</artifactId><version>$version</version></dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
  </dependencies>
</project>
POM
    echo "getting Apache Kafka $version from Maven Central" >&2
    if mvn --batch-mode --quiet --file "$work/pom.xml" dependency:copy-dependencies -DoutputDirectory=libs >&2; then
        # One rename, so that an interrupted download never passes for a whole one.
        mv -T "$work/libs" "$libs" || true
    fi
    rm -r "$work"
    [[ -d $libs ]] || die "Maven could not get Kafka $version; see above, or set KAFKA_LIBS"
}

case ${1:-} in
    "") usage >&2; exit 2 ;;
    -h | --help) usage; exit ;;
    format | server) [[ -f ${2:-} ]] || die "$1 needs a server.properties file" ;;
esac

libs=${KAFKA_LIBS:-}
if [[ -z $libs ]]; then
    version=${KAFKA_VERSION:-4.4.0}
    libs=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/target/kafka/$version
    [[ -d $libs ]] || download "$version" "$libs"
fi
compgen -G "$libs/kafka*.jar" >/dev/null || die "$libs has no Kafka jars; set KAFKA_LIBS to a folder that does"

java=${JAVA_HOME:+$JAVA_HOME/bin/}java
read -ra options <<<"-Dorg.slf4j.simpleLogger.defaultLogLevel=error ${KAFKA_OPTS:-}"
command=$1
shift
case $command in
    libs) echo "$libs"; exit ;;
    # Any id will do, and a fixed one lets several nodes be formatted into one cluster.
    format) set -- kafka.tools.StorageTool format --cluster-id c3Bvb2wta2Fma2EtcGVlcg --config "$@" ;;
    server)
        read -ra heap <<<"${KAFKA_HEAP_OPTS:--Xms1g -Xmx1g}"
        options=("${heap[@]}" -XX:+UseG1GC -XX:MaxGCPauseMillis=20 "${options[@]}")
        set -- kafka.Kafka "$@"
        ;;
    [[:upper:]]* | consumer.* | reassign.*) set -- "org.apache.kafka.tools.$command" "$@" ;;
    *) set -- "$command" "$@" ;;
esac
command -v "$java" >/dev/null || die "$java is not there; install Java 17 or later, or set JAVA_HOME"
# With exec the caller's process id is Java's, for signals and for --broker-pid.
exec "$java" "${options[@]}" -cp "$libs/*" "$@"
