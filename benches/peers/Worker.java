import com.sun.management.OperatingSystemMXBean;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.atomic.AtomicBoolean;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryOneTime;

/** Curator's side of the benchmark. worker.rs describes the protocol. One JVM serves every trial. */
public class Worker {
    static class Mutex extends InterProcessMutex {
        Mutex(CuratorFramework client, String path) {
            super(client, path);
        }

        /** Curator has no token, so its sequence number stands in for the order check. */
        long number() {
            String node = getLockPath();
            return Long.parseLong(node.substring(node.length() - 10));
        }
    }

    public static void main(String[] arguments) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            trial(line.split(" "), input);
        }
        System.exit(0);
    }

    static void trial(String[] words, BufferedReader input) throws Exception {
        int sessions = Integer.parseInt(words[2]), tasks = Integer.parseInt(words[3]);
        int paths = Integer.parseInt(words[4]), hold = Integer.parseInt(words[5]);
        List<CuratorFramework> clients = new ArrayList<>();
        for (int session = 0; session < sessions; session++) {
            CuratorFramework client = CuratorFrameworkFactory.newClient(words[0], 20_000, 20_000, new RetryOneTime(100));
            client.start();
            client.blockUntilConnected();
            clients.add(client);
        }
        ConcurrentLinkedQueue<long[]> grants = new ConcurrentLinkedQueue<>();
        AtomicBoolean over = new AtomicBoolean();
        List<Thread> threads = new ArrayList<>();
        for (int task = 0; task < tasks; task++) {
            int path = task % paths;
            Mutex mutex = new Mutex(clients.get(task % sessions), words[1] + "/" + path);
            Thread thread = new Thread(() -> {
                try {
                    while (!over.get()) {
                        long asked = System.nanoTime();
                        mutex.acquire();
                        long granted = System.nanoTime(), number = mutex.number();
                        if (hold > 0) {
                            Thread.sleep(hold);
                        }
                        grants.add(new long[] {path, number, asked, granted, System.nanoTime()});
                        mutex.release();
                    }
                } catch (Exception error) {
                    if (!over.get()) {
                        error.printStackTrace();
                        System.exit(1);
                    }
                }
            });
            thread.start();
            threads.add(thread);
        }
        System.out.println("started");
        OperatingSystemMXBean system = (OperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();
        while ("mark".equals(input.readLine())) {
            System.out.println(System.nanoTime() + " " + system.getProcessCpuTime());
        }
        over.set(true);
        StringBuilder report = new StringBuilder();
        for (long[] grant : grants) {
            report.append(grant[0] + " " + grant[1] + " " + grant[2] + " " + grant[3] + " " + grant[4] + "\n");
        }
        clients.forEach(CuratorFramework::close);
        for (Thread thread : threads) {
            thread.interrupt();
        }
        for (Thread thread : threads) {
            thread.join();
        }
        System.out.println(report + "end");
    }
}
