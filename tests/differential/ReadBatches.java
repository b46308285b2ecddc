import java.io.DataInputStream;
import java.io.FileInputStream;
import java.nio.ByteBuffer;
import java.util.zip.CRC32C;
import org.apache.kafka.common.record.internal.MemoryRecords;
import org.apache.kafka.common.utils.internals.BufferSupplier;

/**
 * Reads batches as Java's consumer does. The file has each behind its length. For each it prints the count of
 * records and a checksum of their values, or "unreadable" and why.
 */
public class ReadBatches {
    public static void main(String[] args) throws Exception {
        var buffers = BufferSupplier.create();
        try (var file = new DataInputStream(new FileInputStream(args[0]))) {
            while (file.available() > 0) {
                var batch = ByteBuffer.wrap(file.readNBytes(file.readInt()));
                try {
                    System.out.println(read(batch, buffers));
                } catch (Throwable error) {
                    System.out.println("unreadable: " + error.toString().replace('\n', ' '));
                }
            }
        }
    }

    static String read(ByteBuffer bytes, BufferSupplier buffers) {
        var batch = MemoryRecords.readableRecords(bytes).batches().iterator().next();
        batch.ensureValid();
        var values = new CRC32C();
        int count = 0;
        try (var records = batch.streamingIterator(buffers)) {
            for (; records.hasNext(); count++) {
                var record = records.next();
                for (var header : record.headers()) {
                    header.key();
                }
                if (record.hasValue()) {
                    values.update(record.value());
                }
            }
        }
        return count + " " + values.getValue();
    }
}
