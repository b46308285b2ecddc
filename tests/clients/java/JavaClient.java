import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Future;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.consumer.RoundRobinAssignor;
import org.apache.kafka.clients.consumer.StickyAssignor;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.ProducerFencedException;
import org.apache.kafka.common.errors.RebalanceInProgressException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Apache Kafka's own client, behind the line protocol of ../matrix/program.py. It runs on 3.9 and 4.x. */
public final class JavaClient {
    private static final Map<String, Class<?>> ASSIGNORS = Map.of(
            "range", RangeAssignor.class,
            "roundrobin", RoundRobinAssignor.class,
            "sticky", StickyAssignor.class,
            "cooperative-sticky", CooperativeStickyAssignor.class);

    private final String bootstrap;
    private final String name;
    private final Map<String, String> options = new HashMap<>();
    private final CountDownLatch leave = new CountDownLatch(1);
    private final BlockingQueue<String> steps = new LinkedBlockingQueue<>();

    private JavaClient(String bootstrap, String[] words) {
        this.bootstrap = bootstrap;
        this.name = words[1];
        Arrays.stream(words).skip(2).map(word -> word.split("=", 2)).forEach(pair -> options.put(pair[0], pair[1]));
    }

    public static void main(String[] arguments) throws IOException {
        var release = new Properties();
        release.load(KafkaConsumer.class.getResourceAsStream("/kafka/kafka-version.properties"));
        System.out.println(release.getProperty("version"));
        var members = new HashMap<String, JavaClient>();
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            var words = line.split(" ");
            if (words[0].equals("step")) {
                members.get(words[1]).steps.add(words[2]);
                continue;
            }
            var task = new JavaClient(arguments[0], words);
            var previous = members.put(task.name, task);
            switch (words[0]) {
                case "produce" -> task.start(task::produce);
                case "join" -> task.start(task::consume);
                case "copy" -> task.start(task::copy);
                case "leave" -> previous.leave.countDown();
                default -> throw new IllegalArgumentException(line);
            }
        }
        System.exit(0);
    }

    private void start(Callable<Void> work) {
        new Thread(() -> {
            try {
                work.call();
                say("done");
            } catch (Exception | LinkageError error) {
                error.printStackTrace();
                say("failed " + error.toString().replace('\n', ' '));
            }
        }).start();
    }

    private void say(String event) {
        System.out.println(name + " " + event);
    }

    private Map<String, Object> commonSettings() {
        return new HashMap<>(Map.of("bootstrap.servers", bootstrap, "client.id", name, "enable.metrics.push", false));
    }

    private Void produce() throws Exception {
        try (var producer = new KafkaProducer<>(commonSettings(), new StringSerializer(), new StringSerializer())) {
            int next = Integer.parseInt(options.get("from"));
            do {
                int end = options.containsKey("to")
                        ? Integer.parseInt(options.get("to"))
                        : next + Integer.parseInt(options.get("batch"));
                var results = new ArrayList<Future<?>>();
                for (; next < end; next++) {
                    results.add(producer.send(new ProducerRecord<>(options.get("topic"), "key-" + next % 50, "" + next)));
                }
                for (var result : results) {
                    result.get();
                }
                say("acknowledged " + end);
            } while (!options.containsKey("to") && !leave.await(100, TimeUnit.MILLISECONDS));
        }
        return null;
    }

    private Void copy() throws InterruptedException {
        var settings = commonSettings();
        settings.put("transactional.id", options.get("id"));
        settings.put("transaction.timeout.ms", options.get("timeout"));
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
                var consumer = new KafkaConsumer<>(consumerSettings(), new StringDeserializer(), new StringDeserializer())) {
            producer.initTransactions();
            say("ready");
            for (String step; !(step = steps.take()).equals("stop"); ) {
                switch (step) {
                    case "commit" -> {
                        producer.commitTransaction();
                        say("did-commit");
                    }
                    case "abort" -> {
                        producer.abortTransaction();
                        consumer.committed(consumer.assignment()).forEach(consumer::seek);
                        say("did-abort");
                    }
                    default -> {
                        copyBatch(consumer, producer, step);
                        say("open");
                    }
                }
            }
        } catch (ProducerFencedException fenced) {
            say("fenced");
        }
        return null;
    }

    private void copyBatch(KafkaConsumer<String, String> consumer, KafkaProducer<String, String> producer, String label) {
        if (consumer.subscription().isEmpty()) {
            consumer.subscribe(List.of(options.get("topic")));
        }
        producer.beginTransaction();
        var offsets = new HashMap<TopicPartition, OffsetAndMetadata>();
        for (int left = Integer.parseInt(options.get("batch")); left > 0; ) {
            for (var record : consumer.poll(Duration.ofMillis(100))) {
                producer.send(new ProducerRecord<>(options.get("into"), record.key(), record.value() + "@" + label));
                offsets.put(new TopicPartition(record.topic(), record.partition()), new OffsetAndMetadata(record.offset() + 1));
                left--;
            }
        }
        producer.flush();
        producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
    }

    private boolean newProtocol() {
        return "consumer".equals(options.get("protocol"));
    }

    private Map<String, Object> consumerSettings() {
        var settings = commonSettings();
        settings.put("group.id", options.get("group"));
        settings.put("enable.auto.commit", false);
        settings.put("auto.offset.reset", "earliest");
        settings.put("isolation.level", options.getOrDefault("isolation", "read_uncommitted"));
        var assignor = options.get("assignor");
        if (newProtocol()) {
            settings.put("group.protocol", "consumer");
            if (assignor != null) {
                settings.put("group.remote.assignor", assignor);
            }
        } else {
            settings.put("heartbeat.interval.ms", options.get("heartbeat"));
            settings.put("session.timeout.ms", options.get("session"));
            if (assignor != null) {
                settings.put("partition.assignment.strategy", ASSIGNORS.get(assignor).getName());
            }
        }
        if (options.containsKey("instance")) {
            settings.put("group.instance.id", options.get("instance"));
        }
        if (options.containsKey("recovery")) {
            settings.put("metadata.recovery.strategy", options.get("recovery"));
        }
        if (options.containsKey("pattern")) {
            settings.put("metadata.max.age.ms", 1000);
        }
        return settings;
    }

    private Void consume() {
        try (var consumer = new KafkaConsumer<>(consumerSettings(), new StringDeserializer(), new StringDeserializer())) {
            var member = new Member(consumer);
            var pattern = options.get("pattern");
            if (pattern == null) {
                consumer.subscribe(List.of(options.get("topic")), member);
            } else if (newProtocol()) {
                // Unlike a Pattern, this one is matched by the broker.
                consumer.subscribe(new SubscriptionPattern(pattern), member);
            } else {
                consumer.subscribe(Pattern.compile(pattern), member);
            }
            while (leave.getCount() > 0) {
                member.poll();
            }
            say("closing");
        }
        return null;
    }

    private final class Member implements ConsumerRebalanceListener {
        private final KafkaConsumer<String, String> consumer;
        private final Map<TopicPartition, OffsetAndMetadata> uncommitted = new HashMap<>();

        Member(KafkaConsumer<String, String> consumer) {
            this.consumer = consumer;
        }

        void poll() {
            for (var record : consumer.poll(Duration.ofMillis(100))) {
                var partition = new TopicPartition(record.topic(), record.partition());
                say("record " + label(partition) + " " + record.offset() + " " + record.key() + " " + record.value());
                uncommitted.put(partition, new OffsetAndMetadata(record.offset() + 1));
            }
            commit();
        }

        private void commit() {
            if (uncommitted.isEmpty()) {
                return;
            }
            try {
                consumer.commitSync(Map.copyOf(uncommitted));
            } catch (RebalanceInProgressException | CommitFailedException refused) {
                System.err.println(name + ": a rebalance overtook a commit: " + refused);
                return;
            }
            uncommitted.forEach((partition, next) -> say("committed " + label(partition) + " " + next.offset()));
            uncommitted.clear();
        }

        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
            say("assigned " + labels(partitions));
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
            commit();
            onPartitionsLost(partitions);
        }

        @Override
        public void onPartitionsLost(Collection<TopicPartition> partitions) {
            uncommitted.keySet().removeAll(partitions);
            say("revoked " + labels(partitions));
        }
    }

    private static String label(TopicPartition partition) {
        return partition.topic() + ":" + partition.partition();
    }

    private static String labels(Collection<TopicPartition> partitions) {
        return partitions.stream().map(JavaClient::label).collect(Collectors.joining(" "));
    }
}
