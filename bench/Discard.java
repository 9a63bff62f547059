import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.ChangeEventFormat;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;

/**
 * Runs Debezium's embedded engine until it has thrown away a given number of records.
 *
 * <p>Usage: Discard PROPERTIES_FILE RECORDS. The records are never serialised, and the process ends at the
 * last one, without shutting the engine down.
 */
public class Discard {
    public static void main(String[] args) throws Exception {
        var properties = new Properties();
        try (var file = Files.newBufferedReader(Path.of(args[0]))) {
            properties.load(file);
        }
        var missing = new AtomicLong(Long.parseLong(args[1]));
        DebeziumEngine.create(ChangeEventFormat.of(Connect.class))
                .using(properties)
                .using((success, message, error) -> {
                    System.err.println(message);
                    if (error != null) {
                        error.printStackTrace();
                    }
                })
                .notifying((records, committer) -> {
                    long left = missing.addAndGet(-records.size());
                    if (left < 0) {
                        System.err.println(-left + " records too many");
                    }
                    if (left <= 0) {
                        Runtime.getRuntime().halt(left == 0 ? 0 : 1);
                    }
                    if (!records.isEmpty()) {
                        committer.markProcessed(records.get(records.size() - 1));
                    }
                    committer.markBatchFinished();
                })
                .build()
                .run();
        System.err.println("the engine stopped with " + missing + " records missing");
        System.exit(1);
    }
}
