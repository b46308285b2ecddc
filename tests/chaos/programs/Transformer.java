import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.stream.Collectors;
import org.apache.kafka.clients.consumer.CloseOptions;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.InvalidProducerEpochException;
import org.apache.kafka.common.errors.InvalidTxnStateException;
import org.apache.kafka.common.errors.ProducerFencedException;
import org.apache.kafka.common.errors.TransactionAbortableException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** The command `transform` of ../tasks.py, in Apache Kafka's own client. */
final class Transformer implements ConsumerRebalanceListener {
    /** What a timeout, a successor or a rebalance makes of a transaction. Any other error fails the run. */
    private static final Set<Class<?>> PASSING = Set.of(
            ProducerFencedException.class,
            InvalidProducerEpochException.class,
            InvalidTxnStateException.class,
            TransactionAbortableException.class,
            CommitFailedException.class);

    private final Map<String, Object> settings;
    private final Map<String, String> options;
    private final Consumer<String> say;
    private KafkaProducer<String, String> producer;
    private int count;

    Transformer(Map<String, Object> settings, Map<String, String> options, Consumer<String> say) {
        this.settings = settings;
        this.options = options;
        this.say = say;
    }

    // With a listener, partitions are given up only inside poll, and so between transactions.
    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {}

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {}

    void run(CountDownLatch leave) throws InterruptedException {
        producer = successor();
        while (leave.getCount() > 0) {
            var consumer = newConsumer();
            consumer.subscribe(List.of(options.get("topic")), this);
            var first = producer;
            while (producer == first && !leave.await(250, TimeUnit.MILLISECONDS)) {
                ConsumerRecords<String, String> records;
                try {
                    records = consumer.poll(Duration.ofMillis(100));
                } catch (KafkaException error) {
                    ChaosClient.rideOutDamage(error, say);
                    producer = successor();
                    break;
                }
                if (!records.isEmpty()) {
                    transact(consumer, records);
                }
            }
            // Without the abort that an orderly close would send.
            first.close(Duration.ZERO);
            // Only the group's offsets tell a successor where to go on.
            consumer.close(CloseOptions.timeout(Duration.ofMillis(Integer.parseInt(options.get("timeout")))));
        }
        producer.close(Duration.ZERO);
    }

    private KafkaConsumer<String, String> newConsumer() {
        var own = new HashMap<>(settings);
        own.put("group.id", options.get("group"));
        own.put("group.protocol", "consumer");
        own.put("isolation.level", "read_committed");
        own.put("enable.auto.commit", false);
        own.put("auto.offset.reset", "earliest");
        own.put("fetch.max.wait.ms", 100);
        own.put("metadata.max.age.ms", 1000);
        own.put("max.poll.records", 100);
        return new KafkaConsumer<>(own, new StringDeserializer(), new StringDeserializer());
    }

    private KafkaProducer<String, String> successor() {
        var own = new HashMap<>(settings);
        own.put("transactional.id", settings.get("client.id"));
        own.put("transaction.timeout.ms", options.get("lifetime"));
        own.put("delivery.timeout.ms", Integer.MAX_VALUE);
        own.put("max.block.ms", Integer.MAX_VALUE);
        // For the reason that ChaosClient gives.
        own.put("max.in.flight.requests.per.connection", 1);
        var next = new KafkaProducer<>(own, new StringSerializer(), new StringSerializer());
        next.initTransactions();
        return next;
    }

    private void write(KafkaProducer<String, String> writer, String name, List<Integer> numbers) {
        int partitions = Integer.parseInt(options.get("partitions"));
        for (int number : numbers) {
            int offset = number / partitions;
            var key = options.get("group") + "-" + offset % Integer.parseInt(options.get("keys"));
            var value = name + " " + number + " " + "x".repeat(number % 50);
            for (int step = 0; step < 2; step++) {
                writer.send(new ProducerRecord<>(options.get("output"), (offset + step) % partitions, key, value));
            }
            writer.send(new ProducerRecord<>(options.get("latest"), number % partitions, key, value));
        }
    }

    private void report(String name, KafkaException error) {
        for (Throwable cause = error; cause != null; cause = cause.getCause()) {
            if (PASSING.contains(cause.getClass())) {
                say.accept("error " + name + " " + cause.getClass().getSimpleName());
                return;
            }
        }
        throw error;
    }

    /** Replaces the producer, if it needs a successor. */
    private void transact(KafkaConsumer<String, String> consumer, ConsumerRecords<String, String> records) {
        count++;
        var plan = count % 30 == 10 ? "zombie" : count % 6 == 3 ? "abort" : "commit";
        var name = settings.get("client.id") + "/" + count + "/" + plan;
        var numbers = new ArrayList<Integer>();
        var offsets = new HashMap<TopicPartition, OffsetAndMetadata>();
        for (var each : records) {
            numbers.add(Integer.valueOf(each.value().split(" ")[1]));
            offsets.put(new TopicPartition(each.topic(), each.partition()), new OffsetAndMetadata(each.offset() + 1, name));
        }
        say.accept("open " + name + " " + numbers.stream().map(String::valueOf).collect(Collectors.joining(" ")));
        var writer = producer;
        try {
            writer.beginTransaction();
            write(writer, name, numbers);
            writer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
            if (!plan.equals("commit")) {
                writer.flush();
            }
            if (plan.equals("zombie")) {
                producer = successor();
                write(writer, name, numbers.subList(0, count / 30 % 2));
            }
            if (!plan.equals("abort")) {
                say.accept("committing " + name);
                writer.commitTransaction();
                say.accept("committed " + name);
                return;
            }
        } catch (KafkaException error) {
            report(name, error);
        }
        if (producer == writer && abort(name)) {
            for (var partition : records.partitions()) {
                consumer.seek(partition, records.records(partition).get(0).offset());
            }
        }
    }

    private boolean abort(String name) {
        try {
            producer.abortTransaction();
            say.accept("aborted " + name);
            return true;
        } catch (KafkaException error) {
            report(name, error);
            producer = successor();
            return false;
        }
    }
}
