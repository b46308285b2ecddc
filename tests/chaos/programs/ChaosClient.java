import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Arrays;
import java.util.Collection;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Semaphore;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.NoOffsetForPartitionException;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.RebalanceInProgressException;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Apache Kafka's own client, behind the line protocol of ../tasks.py. */
public final class ChaosClient {
    private static final int MOST_UNACKNOWLEDGED = 2000;
    private static final int DAMAGE_MS = 500;
    /** The client has no class of exception for a bad batch. */
    private static final Pattern DAMAGE =
            Pattern.compile("(?:Record batch for partition|corrupt message .* topic-partition) (\\S+)-(\\d+)");

    private final String name;
    private final Map<String, String> options = new HashMap<>();
    private final Map<String, Object> settings = new HashMap<>();
    private final CountDownLatch leave = new CountDownLatch(1);

    private ChaosClient(String bootstrap, String[] words) {
        name = words[1];
        Arrays.stream(words).skip(2).map(word -> word.split("=", 2)).forEach(pair -> options.put(pair[0], pair[1]));
        settings.put("bootstrap.servers", bootstrap);
        settings.put("client.id", name);
        settings.put("enable.metrics.push", false);
        settings.put("request.timeout.ms", options.get("timeout"));
        settings.put("socket.connection.setup.timeout.ms", options.get("timeout"));
        settings.put("socket.connection.setup.timeout.max.ms", options.get("timeout"));
        for (var backoff : List.of("retry.backoff.ms", "retry.backoff.max.ms", "reconnect.backoff.ms")) {
            settings.put(backoff, 50);
        }
        settings.put("reconnect.backoff.max.ms", 200);
    }

    public static void main(String[] arguments) throws IOException {
        var release = new Properties();
        release.load(KafkaConsumer.class.getResourceAsStream("/kafka/kafka-version.properties"));
        System.out.println(release.getProperty("version"));
        var tasks = new HashMap<String, ChaosClient>();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            var words = line.split(" ");
            if (words[0].equals("leave")) {
                tasks.remove(words[1]).leave.countDown();
            } else {
                var task = new ChaosClient(arguments[0], words);
                tasks.put(task.name, task);
                new Thread(() -> task.run(words[0])).start();
            }
        }
        System.exit(0);
    }

    private void run(String command) {
        try {
            switch (command) {
                case "produce" -> produce();
                case "join" -> join();
                case "transform" -> new Transformer(settings, options, this::say).run(leave);
                default -> throw new IllegalArgumentException(command);
            }
            say("done");
        } catch (InterruptedException | RuntimeException error) {
            fail(error);
        }
    }

    private void say(String event) {
        System.out.println(name + " " + event);
    }

    private void fail(Exception error) {
        error.printStackTrace();
        say("failed " + error.toString().replace('\n', ' '));
    }

    /** Throws any error but that of a bad batch, which a consumer keeps and throws again for as long as it lives. */
    static void rideOutDamage(KafkaException error, Consumer<String> say) throws InterruptedException {
        for (Throwable cause = error; cause != null; cause = cause.getCause()) {
            var found = DAMAGE.matcher(String.valueOf(cause.getMessage()));
            if (found.find()) {
                say.accept("damaged " + found.group(1) + ":" + found.group(2));
                Thread.sleep(DAMAGE_MS);
                return;
            }
        }
        throw error;
    }

    private int number(String option) {
        return Integer.parseInt(options.get(option));
    }

    private static String describe(String topic, int partition, long offset, String key, String value) {
        return topic + ":" + partition + " " + offset + " " + key + " " + value.substring(0, value.lastIndexOf(' '));
    }

    private void produce() throws InterruptedException {
        settings.put("enable.idempotence", true);
        settings.put("acks", "all");
        settings.put("delivery.timeout.ms", Integer.MAX_VALUE);
        settings.put("compression.type", options.get("codec"));
        settings.put("linger.ms", 0);
        // The client counts requests in flight for each broker, not for each partition. While one waits at a silent
        // leader, it would send the next leader more batches than the five that a broker remembers, and the
        // retry would be out of order for ever. librdkafka counts for each partition, and does keep five in flight.
        settings.put("max.in.flight.requests.per.connection", 1);
        var topic = options.get("topic");
        int unique = Integer.parseInt(options.getOrDefault("unique", "0"));
        var room = new Semaphore(MOST_UNACKNOWLEDGED);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            long due = System.nanoTime();
            for (int n = 0; !leave.await(due - System.nanoTime(), TimeUnit.NANOSECONDS); n++) {
                room.acquire();
                // Now and then a record is large enough to take the broker's zero-copy paths.
                var padding = new byte[n % 1009 == 1008 ? 10_000 : n % 50];
                ThreadLocalRandom.current().nextBytes(padding);
                var value = name + " " + n + " " + HexFormat.of().formatHex(padding);
                var shared = Integer.toString(n / number("partitions") % number("keys"));
                var key = unique > 0 && n % unique == 0 ? name + "-" + n : shared;
                long sent = System.nanoTime();
                producer.send(new ProducerRecord<>(topic, n % number("partitions"), key, value), (written, error) -> {
                    room.release();
                    if (error != null) {
                        fail(error);
                        return;
                    }
                    long waited = TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - sent);
                    say("acked " + describe(topic, written.partition(), written.offset(), key, value) + " " + waited);
                });
                due = Math.max(due + 1_000_000_000 / number("rate"), sent - 100_000_000);
            }
        }
    }

    private void join() throws InterruptedException {
        settings.put("group.id", options.get("group"));
        settings.put("group.protocol", "consumer");
        settings.put("isolation.level", options.getOrDefault("isolation", "read_uncommitted"));
        settings.put("enable.auto.commit", false);
        // With no way to reset, a position that the log no longer has is an error, as is a log that diverged.
        settings.put("auto.offset.reset", "none");
        settings.put("fetch.max.wait.ms", 100);
        settings.put("metadata.max.age.ms", 1000);
        settings.put("max.poll.records", 10_000);
        while (leave.getCount() > 0) {
            try {
                readAsMember();
            } catch (KafkaException error) {
                rideOutDamage(error, this::say);
            }
        }
    }

    private void readAsMember() throws InterruptedException {
        var uncommitted = new HashMap<TopicPartition, OffsetAndMetadata>();
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(options.get("topics").split(",")), new ConsumerRebalanceListener() {
                @Override
                public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
                    uncommitted.keySet().removeAll(partitions);
                }

                @Override
                public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}
            });
            while (!leave.await(100, TimeUnit.MILLISECONDS)) {
                try {
                    var records = consumer.poll(Duration.ofMillis(100));
                    for (var each : records) {
                        say("record " + describe(each.topic(), each.partition(), each.offset(), each.key(), each.value()));
                    }
                    uncommitted.putAll(records.nextOffsets());
                } catch (NoOffsetForPartitionException unread) {
                    unread.partitions().forEach(partition -> consumer.seek(partition, 0));
                }
                commit(consumer, uncommitted);
            }
        }
    }

    private void commit(KafkaConsumer<String, String> consumer, Map<TopicPartition, OffsetAndMetadata> uncommitted) {
        try {
            consumer.commitSync(Map.copyOf(uncommitted));
        } catch (CommitFailedException | RebalanceInProgressException | RetriableException passing) {
            return;
        }
        uncommitted.forEach((partition, next) ->
                say("committed " + partition.topic() + ":" + partition.partition() + " " + next.offset()));
        uncommitted.clear();
    }
}
