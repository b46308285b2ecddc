import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Arrays;
import org.apache.kafka.common.utils.internals.Exit;

/**
 * Runs Kafka's tools, unchanged, one after another in one JVM, so that their code is compiled only once.
 *
 * <p>Each line of input is a tool's class and its arguments, with tabs between. Its output ends with a line "done".
 */
public class WarmTools {
    public static void main(String[] unused) throws Exception {
        Exit.setExitProcedure((status, message) -> {
            if (status != 0) {
                System.exit(status);
            }
        });
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String[] words = line.split("\t");
            Object arguments = Arrays.copyOfRange(words, 1, words.length);
            Class.forName("org.apache.kafka.tools." + words[0]).getMethod("main", String[].class).invoke(null, arguments);
            System.out.println("done");
        }
    }
}
