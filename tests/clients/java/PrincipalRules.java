import java.io.IOException;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.kafka.common.security.ssl.SslPrincipalMapper;

/** Prints a table of rules, subjects and users again, with the users that Kafka gives in the last column. */
public final class PrincipalRules {
    private PrincipalRules() {}

    private static String user(String rules, String subject) {
        try {
            String user = SslPrincipalMapper.fromRules(rules).getName(subject.replace('\u240a', '\n').replace('\u240d', '\r'));
            return user.replace('\n', '\u240a').replace('\r', '\u240d');
        } catch (IOException unmatched) {
            return "!unmatched";
        } catch (IllegalArgumentException | IndexOutOfBoundsException invalid) {
            return "!invalid";
        }
    }

    public static void main(String[] arguments) throws IOException {
        PrintStream out = new PrintStream(System.out, false, StandardCharsets.UTF_8);
        for (String line : Files.readAllLines(Path.of(arguments[0]))) {
            String[] cells = line.split("\t", -1);
            out.println(line.startsWith("#") ? line : String.join("\t", cells[0], cells[1], user(cells[0], cells[1])));
        }
        out.flush();
    }
}
