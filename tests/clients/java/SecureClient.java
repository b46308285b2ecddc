import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.ConsumerGroupMetadata;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.Metric;
import org.apache.kafka.common.MetricName;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Makes an attempt with each file of properties, as scripts/security/support.sh describes. */
public final class SecureClient {
    private final Properties settings = new Properties();
    private final String topic;
    private final int count;

    private SecureClient(String file) throws Exception {
        try (var reader = Files.newBufferedReader(Path.of(file))) {
            settings.load(reader);
        }
        settings.putAll(Map.of("enable.metrics.push", "false", "auto.offset.reset", "earliest",
                "isolation.level", "read_committed", "enable.auto.commit", "false", "max.partition.fetch.bytes", "50000"));
        topic = settings.getProperty("test.topic");
        count = Integer.parseInt(settings.getProperty("test.records"));
    }

    public static void main(String[] files) throws Exception {
        var threads = Executors.newFixedThreadPool(6);
        var outcomes = new ArrayList<Future<String>>();
        for (var file : files) {
            outcomes.add(threads.submit(() -> new SecureClient(file).attempt()));
        }
        for (var outcome : outcomes) {
            try {
                System.out.println(outcome.get());
            } catch (ExecutionException failure) {
                Throwable cause = failure;
                while (cause.getCause() != null && !cause.getClass().getName().matches(".*Auth.*Exception")) {
                    cause = cause.getCause();
                }
                System.out.println(cause.toString().replace('\n', ' '));
            }
        }
        System.exit(0);
    }

    private String attempt() throws Exception {
        return "ok " + produce() + " " + consume();
    }

    private static String value(int number) {
        return String.format("%01000d", number);
    }

    private static String measured(long start, Map<MetricName, ? extends Metric> metrics) {
        var throttles = metrics.entrySet().stream().filter(metric -> metric.getKey().name().endsWith("throttle-time-max"));
        var longest = throttles.mapToLong(metric -> ((Double) metric.getValue().metricValue()).longValue()).sum();
        return (System.nanoTime() - start) / 1_000_000 + " " + longest;
    }

    private void pause() throws Exception {
        var gate = settings.getProperty("test.gate");
        if (gate != null) {
            Files.createFile(Path.of(gate));
            while (Files.exists(Path.of(gate))) {
                Thread.sleep(20);
            }
        }
    }

    private String produce() throws Exception {
        var isTransactional = settings.containsKey("transactional.id");
        var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
        try {
            if (isTransactional) {
                producer.initTransactions();
                producer.beginTransaction();
            }
            producer.partitionsFor(topic);
            var start = System.nanoTime();
            send(producer, 0, count / 2);
            pause();
            send(producer, count / 2, count);
            if (isTransactional) {
                producer.sendOffsetsToTransaction(Map.of(new TopicPartition(topic, 0), new OffsetAndMetadata(0)), group());
                producer.commitTransaction();
            }
            return measured(start, producer.metrics());
        } finally {
            producer.close(Duration.ZERO);
        }
    }

    private ConsumerGroupMetadata group() {
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            return consumer.groupMetadata();
        }
    }

    private void send(KafkaProducer<String, String> producer, int from, int to) throws Exception {
        var results = new ArrayList<Future<?>>();
        var pauseMs = Long.parseLong(settings.getProperty("test.seconds", "0")) * 1000 / count;
        for (int number = from; number < to; number++) {
            results.add(producer.send(new ProducerRecord<>(topic, value(number))));
            Thread.sleep(pauseMs);
        }
        for (var result : results) {
            result.get();
        }
    }

    private String consume() {
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(topic));
            var start = System.nanoTime();
            for (int next = 0; next < count; ) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    if (!record.value().equals(value(next++))) {
                        throw new IllegalStateException("the wrong record is at offset " + record.offset());
                    }
                }
            }
            consumer.commitSync();
            return measured(start, consumer.metrics());
        }
    }
}
