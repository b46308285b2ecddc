import java.io.FileInputStream;
import java.io.IOException;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.Produced;

/** Counts the words of `input`, and writes "WORD COUNT" to `output`. Its argument is a file of settings. */
public final class WordCount {
    public static void main(String[] args) throws IOException {
        var settings = new Properties();
        try (var file = new FileInputStream(args[0])) {
            settings.load(file);
        }
        var text = Serdes.String();
        var builder = new StreamsBuilder();
        builder.stream("input", Consumed.with(text, text))
            .flatMapValues(line -> List.of(line.split(" ")))
            .groupBy((key, word) -> word, Grouped.with(text, text))
            .count()
            .toStream()
            .mapValues((word, count) -> word + " " + count)
            .to("output", Produced.with(text, text));

        var streams = new KafkaStreams(builder.build(), settings);
        // No thread is replaced: an error that Streams holds to be fatal has to fail the check.
        streams.setStateListener((state, previous) -> {
            if (state == KafkaStreams.State.ERROR) {
                Runtime.getRuntime().halt(1);
            }
        });
        streams.start();
    }
}
