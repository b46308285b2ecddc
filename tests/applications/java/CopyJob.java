import java.io.FileInputStream;
import java.util.Properties;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.MapFunction;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.configuration.ConfigurationUtils;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.sink.TransactionNamingStrategy;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.runtime.state.FunctionInitializationContext;
import org.apache.flink.runtime.state.FunctionSnapshotContext;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** Copies `input` to `output`, with all of Flink in this process. Its argument is a file of settings. */
public final class CopyJob {
    /**
     * Holds up its task after each snapshot. The checkpoint completes meanwhile and the sink's commit has to wait,
     * which leaves time for a kill between the two.
     */
    private static final class Stall implements MapFunction<String, String>, CheckpointedFunction {
        private static final long serialVersionUID = 1;
        private boolean isDue;

        @Override
        public String map(String line) throws InterruptedException {
            if (isDue) {
                isDue = false;
                Thread.sleep(1000);
            }
            return line;
        }

        @Override
        public void snapshotState(FunctionSnapshotContext context) {
            isDue = true;
        }

        @Override
        public void initializeState(FunctionInitializationContext context) {}
    }

    public static void main(String[] args) throws Exception {
        var settings = new Properties();
        try (var file = new FileInputStream(args[0])) {
            settings.load(file);
        }
        var servers = settings.getProperty("job.servers");
        var source = KafkaSource.<String>builder()
            .setBootstrapServers(servers)
            .setTopics("input")
            .setGroupId("copy")
            .setStartingOffsets(OffsetsInitializer.earliest())
            .setValueOnlyDeserializer(new SimpleStringSchema())
            .build();
        var sink = KafkaSink.<String>builder()
            .setBootstrapServers(servers)
            .setRecordSerializer(KafkaRecordSerializationSchema.<String>builder()
                .setTopic("output")
                .setKeySerializationSchema(new SimpleStringSchema())
                .setValueSerializationSchema(new SimpleStringSchema())
                .build())
            .setDeliveryGuarantee(DeliveryGuarantee.valueOf(settings.getProperty("job.guarantee")))
            .setTransactionalIdPrefix("copy")
            .setTransactionNamingStrategy(TransactionNamingStrategy.valueOf(settings.getProperty("job.naming")))
            // Flink's default of an hour is more than a broker's transaction.max.timeout.ms allows by default.
            .setProperty("transaction.timeout.ms", "900000")
            .build();

        var flink = StreamExecutionEnvironment.getExecutionEnvironment(ConfigurationUtils.createConfiguration(settings));
        flink.fromSource(source, WatermarkStrategy.noWatermarks(), "input").uid("input")
            .map(new Stall()).uid("stall")
            .sinkTo(sink).uid("output");
        flink.execute("copy");
    }
}
