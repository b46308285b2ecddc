import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Makes a load of `spool bench` with Kafka's own clients, at their defaults: keyed records at a random pace, and groups.
 *
 * <p>Its arguments are the bootstrap server, the topic, and the load's codec, producers, groups, consumers, rate, record
 * size, keys and skew. Each line of input is a number of seconds to write for. It answers with the count of records,
 * once every group has read them.
 */
public class JavaClients {
    private static final AtomicLong READ = new AtomicLong();

    public static void main(String[] args) throws Exception {
        String server = args[0], topic = args[1], codec = args[2];
        int groups = Integer.parseInt(args[4]), consumers = Integer.parseInt(args[5]);
        double rate = Double.parseDouble(args[6]), keys = Double.parseDouble(args[8]);
        double power = 1 - Double.parseDouble(args[9]), low = Math.pow(0.5, power), high = Math.pow(keys + 0.5, power);
        SplittableRandom random = new SplittableRandom(1);

        List<KafkaProducer<String, byte[]>> producers = new ArrayList<>();
        while (producers.size() < Integer.parseInt(args[3])) {
            Map<String, Object> settings = Map.of("bootstrap.servers", server, "compression.type", codec);
            producers.add(new KafkaProducer<>(settings, new StringSerializer(), new ByteArraySerializer()));
        }
        for (int member = 0; member < groups * consumers; member++) {
            String group = topic + "-" + member / consumers;
            Thread thread = new Thread(() -> consume(server, topic, group));
            thread.setDaemon(true);
            thread.start();
        }
        byte[][] values = values(Integer.parseInt(args[7]), random);

        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            long sent = 0, before = READ.get(), start = System.nanoTime();
            for (double due = 0; due < Double.parseDouble(line); due += random.nextExponential() / rate) {
                LockSupport.parkNanos(start + (long) (due * 1e9) - System.nanoTime());
                int key = (int) (Math.pow(low + (high - low) * random.nextDouble(), 1 / power) - 0.5);
                String text = Long.toHexString(1L << 32 | key).substring(1);
                byte[] value = values[(int) (sent++ % values.length)];
                producers.get(random.nextInt(producers.size())).send(new ProducerRecord<>(topic, text, value));
            }
            while (READ.get() - before < sent * groups) {
                Thread.sleep(5);
            }
            System.out.println(sent);
        }
    }

    /** Half random and half text, as `spool bench` makes them. */
    private static byte[][] values(int size, SplittableRandom random) {
        byte[][] values = new byte[1000][size];
        byte[] text = "spool bench ".repeat(size).getBytes();
        for (byte[] value : values) {
            random.nextBytes(value);
            System.arraycopy(text, 0, value, size / 2, size - size / 2);
        }
        return values;
    }

    private static void consume(String server, String topic, String group) {
        Map<String, Object> settings = Map.of("bootstrap.servers", server, "group.id", group, "auto.offset.reset", "earliest");
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of(topic));
            while (true) {
                READ.addAndGet(consumer.poll(Duration.ofSeconds(1)).count());
            }
        }
    }
}
