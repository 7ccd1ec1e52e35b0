import com.sun.management.OperatingSystemMXBean;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessMultiLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Lease;
import org.apache.curator.retry.RetryOneTime;

/** Curator's side of the benchmark. worker.rs describes the protocol. One JVM serves every trial. */
public class Worker {
    static class Mutex extends InterProcessMutex {
        Mutex(CuratorFramework client, String path) {
            super(client, path);
        }

        /** Curator has no token, so its sequence number stands in for the order check. */
        long number() {
            return numberOf(getLockPath());
        }
    }

    static final AtomicLong KEYS = new AtomicLong();

    record Held(long key, long number, AutoCloseable release) {}

    static long numberOf(String node) {
        return Long.parseLong(node.substring(node.length() - 10));
    }

    /** How one task takes its lock. Curator has no cached mutex, so the plain one stands in for that. */
    static Callable<Held> taker(CuratorFramework client, String recipe, String root, int path, int paths) {
        Mutex mutex = new Mutex(client, root + "/" + path);
        switch (recipe) {
            case "NewKey":
                return () -> {
                    long key = KEYS.incrementAndGet();
                    Mutex fresh = new Mutex(client, root + "/" + path + "/" + key);
                    fresh.acquire();
                    return new Held(key, fresh.number(), fresh::release);
                };
            case "MultiLock":
                List<InterProcessLock> parts = new ArrayList<>(List.of(mutex));
                for (int other = 1; other < paths; other++) {
                    parts.add(new Mutex(client, root + "/" + other));
                }
                InterProcessMultiLock all = new InterProcessMultiLock(parts);
                return () -> {
                    all.acquire();
                    return new Held(path, mutex.number(), all::release);
                };
            case "Semaphore":
                InterProcessSemaphoreV2 semaphore = new InterProcessSemaphoreV2(client, root + "/" + path, 3);
                return () -> {
                    Lease lease = semaphore.acquire();
                    return new Held(path, numberOf(lease.getNodeName()), lease);
                };
            default:
                return () -> {
                    mutex.acquire();
                    return new Held(path, mutex.number(), mutex::release);
                };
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
            Callable<Held> take = taker(clients.get(task % sessions), words[6], words[1], task % paths, paths);
            Thread thread = new Thread(() -> {
                try {
                    while (!over.get()) {
                        long asked = System.nanoTime();
                        Held held = take.call();
                        long granted = System.nanoTime();
                        if (hold > 0) {
                            Thread.sleep(hold);
                        }
                        grants.add(new long[] {held.key(), held.number(), asked, granted, System.nanoTime()});
                        held.release().close();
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
