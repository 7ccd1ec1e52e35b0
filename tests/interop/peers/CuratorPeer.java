import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.ArrayDeque;
import java.util.Collection;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.TreeSet;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import java.util.logging.LogManager;
import java.util.stream.Collectors;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.atomic.DistributedAtomicLong;
import org.apache.curator.framework.recipes.cache.CuratorCache;
import org.apache.curator.framework.recipes.leader.*;
import org.apache.curator.framework.recipes.locks.*;
import org.apache.curator.framework.recipes.nodes.GroupMember;
import org.apache.curator.framework.recipes.nodes.PersistentNode;
import org.apache.curator.framework.recipes.shared.SharedCount;
import org.apache.curator.retry.RetryNTimes;
import org.apache.zookeeper.CreateMode;

/** Runs Curator's recipes on command. The protocol is described in ../peer.rs. */
public final class CuratorPeer {
    public static void main(String[] arguments) throws Exception {
        // Closing a client under a waiting recipe makes Guava log a harmless failure.
        LogManager.getLogManager().reset();
        var sessions = new HashMap<String, CuratorPeer>();
        var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            var words = List.of(line.split(" "));
            var session = sessions.computeIfAbsent(words.get(1), name -> new CuratorPeer());
            if (words.get(2).equals("close")) {
                new Thread(sessions.remove(words.get(1))::close).start();
            } else {
                var rest = words.subList(3, words.size());
                session.thread.execute(() -> session.answer(words.get(0), words.get(2), rest));
            }
        }
        Runtime.getRuntime().halt(0);
    }

    /** Curator's locks belong to a thread, so a session runs all its commands on one. */
    private final ExecutorService thread = Executors.newSingleThreadExecutor();

    private final Map<List<String>, Recipe> recipes = new HashMap<>();
    private final Map<String, InterProcessReadWriteLock> pairs = new HashMap<>();
    private final Map<String, SharedCount> counts = new HashMap<>();
    private final CountDownLatch revoked = new CountDownLatch(1);
    private volatile CuratorFramework client;
    private String identity;
    // A session has at most one of each of these.
    private CuratorCache cache;
    private PersistentNode node;
    private GroupMember member;

    private void close() {
        thread.shutdownNow();
        if (client != null) client.close();
    }

    private void answer(String id, String verb, List<String> words) {
        try {
            System.out.println(id + " ok " + run(verb, words));
        } catch (Throwable failure) {
            System.out.println(id + " error " + failure.toString().replace('\n', ' '));
        }
    }

    private Object run(String verb, List<String> words) throws Exception {
        switch (verb) {
            case "version" -> {
                return version();
            }
            case "open" -> open(words.get(0), words.get(1), words.get(2), words.subList(3, words.size()));
            case "acquire" -> recipe(words).acquire.run();
            case "try" -> {
                return recipe(words).attempt.call();
            }
            case "release" -> recipe(words).release.run();
            case "participants" -> {
                return String.join(" ", recipe(words).participants.call());
            }
            case "make-revocable" -> mutex(words).makeRevocable(lock -> revoked.countDown());
            case "await-revocation" -> revoked.await();
            case "revoke" -> Revoker.attemptRevoke(client, words.get(0));
            case "set-null" -> client.setData().forPath(words.get(0), null);
            case "get-count" -> {
                return count(words.get(0), words.get(1)).getCount();
            }
            case "set-count" -> count(words.get(0), words.get(1)).setCount(Integer.parseInt(words.get(2)));
            case "cached" -> {
                if (cache == null) (cache = CuratorCache.build(client, words.get(0))).start();
                return cache.get(words.get(1)).map(found -> new String(found.getData(), UTF_8)).orElse("nothing");
            }
            case "persist" -> persist(words.get(0), words.get(1).getBytes(UTF_8));
            case "members" -> {
                if (member == null) {
                    (member = new GroupMember(client, words.get(0), words.get(1), identity.getBytes(UTF_8))).start();
                }
                return String.join(" ", new TreeSet<>(member.getCurrentMembers().keySet()));
            }
            case "increment" -> {
                return new DistributedAtomicLong(client, words.get(0), new RetryNTimes(100, 1)).increment().postValue();
            }
            default -> throw new IllegalArgumentException(verb);
        }
        return "";
    }

    /** The release of Curator's three jars. It fails if the class path mixes releases. */
    private static String version() throws Exception {
        var versions = new HashSet<String>();
        for (var part : List.of("client", "framework", "recipes")) {
            var pom = new Properties();
            pom.load(Revoker.class.getResourceAsStream(
                    "/META-INF/maven/org.apache.curator/curator-" + part + "/pom.properties"));
            versions.add(pom.getProperty("version"));
        }
        if (versions.size() != 1) throw new IllegalStateException("a mix of releases: " + versions);
        return versions.iterator().next();
    }

    private void open(String servers, String root, String identity, List<String> logins) throws Exception {
        this.identity = identity;
        var builder = CuratorFrameworkFactory.builder();
        for (String login : logins) builder.authorization("digest", login.getBytes(UTF_8));
        client = builder
                .connectString(servers)
                .namespace(root.substring(1))
                .ensembleTracker(false)
                .defaultData(identity.getBytes(UTF_8))
                .retryPolicy(new RetryNTimes(5, 100))
                .build();
        client.start();
        client.blockUntilConnected();
    }

    private void persist(String path, byte[] data) throws Exception {
        if (node == null) (node = new PersistentNode(client, CreateMode.EPHEMERAL, false, path, data)).start();
        node.waitForInitialCreate(60_000, MILLISECONDS);
        node.setData(data);
    }

    /** Curator's own driver puts the client's default data in place of null. */
    private static final class NullData extends StandardLockInternalsDriver {
        @Override
        public String createsTheLock(CuratorFramework client, String path, byte[] data) throws Exception {
            return client.create()
                    .creatingParentContainersIfNeeded()
                    .withProtection()
                    .withMode(CreateMode.EPHEMERAL_SEQUENTIAL)
                    .forPath(path, null);
        }
    }

    private interface Action {
        void run() throws Exception;
    }

    private static final class Recipe {
        InterProcessLock lock;
        Action acquire;
        Action release;
        Callable<Boolean> attempt;
        Callable<Collection<String>> participants;
    }

    private InterProcessMutex mutex(List<String> words) throws Exception {
        return (InterProcessMutex) recipe(words).lock;
    }

    private Recipe recipe(List<String> words) throws Exception {
        if (!recipes.containsKey(words)) recipes.put(words, make(words));
        return recipes.get(words);
    }

    private Recipe make(List<String> words) throws Exception {
        String path = words.get(1);
        return switch (words.get(0)) {
            case "mutex" -> lock(new InterProcessMutex(client, path));
            case "null-mutex" -> lock(new InterProcessMutex(client, path, new NullData()));
            case "read" -> lock(pair(path).readLock());
            case "write" -> lock(pair(path).writeLock());
            case "semaphore-mutex" -> lock(new InterProcessSemaphoreMutex(client, path));
            case "multi" -> lock(new InterProcessMultiLock(client, words.subList(1, words.size())));
            case "semaphore" -> leases(
                    new InterProcessSemaphoreV2(client, path, Integer.parseInt(words.get(2))),
                    Integer.parseInt(words.get(3)));
            case "counted" -> leases(new InterProcessSemaphoreV2(client, path, count(words.get(2), words.get(3))), 1);
            case "latch" -> latch(path);
            case "selector" -> selector(path);
            default -> throw new IllegalArgumentException(words.get(0));
        };
    }

    private InterProcessReadWriteLock pair(String path) {
        return pairs.computeIfAbsent(path, key -> new InterProcessReadWriteLock(client, path));
    }

    private SharedCount count(String path, String seed) throws Exception {
        if (!counts.containsKey(path)) {
            counts.put(path, new SharedCount(client, path, Integer.parseInt(seed)));
            counts.get(path).start();
        }
        return counts.get(path);
    }

    private static Recipe lock(InterProcessLock lock) {
        var recipe = new Recipe();
        recipe.lock = lock;
        recipe.acquire = lock::acquire;
        recipe.attempt = () -> lock.acquire(0, MILLISECONDS);
        recipe.release = lock::release;
        if (lock instanceof InterProcessMutex mutex) recipe.participants = mutex::getParticipantNodes;
        return recipe;
    }

    private static Recipe leases(InterProcessSemaphoreV2 semaphore, int permits) {
        var held = new ArrayDeque<Collection<Lease>>();
        var recipe = new Recipe();
        recipe.acquire = () -> held.add(semaphore.acquire(permits));
        recipe.attempt = () -> {
            var leases = semaphore.acquire(permits, 0, MILLISECONDS);
            return leases != null && held.add(leases);
        };
        recipe.release = () -> semaphore.returnAll(held.remove());
        recipe.participants = semaphore::getParticipantNodes;
        return recipe;
    }

    private Recipe latch(String path) {
        // A latch starts only once, so each term takes a new one.
        LeaderLatch[] latch = {new LeaderLatch(client, path, identity)};
        var recipe = new Recipe();
        recipe.acquire = () -> {
            latch[0].start();
            latch[0].await();
        };
        recipe.release = () -> {
            latch[0].close();
            latch[0] = new LeaderLatch(client, path, identity);
        };
        recipe.participants = () -> candidates(latch[0].getParticipants());
        return recipe;
    }

    private Recipe selector(String path) {
        Semaphore elected = new Semaphore(0), resigned = new Semaphore(0);
        var listener = new LeaderSelectorListenerAdapter() {
            @Override
            public void takeLeadership(CuratorFramework client) throws InterruptedException {
                elected.release();
                resigned.acquire();
            }
        };
        var recipe = new Recipe();
        recipe.acquire = () -> {
            var selector = new LeaderSelector(client, path, listener);
            selector.setId(identity);
            selector.start();
            elected.acquire();
        };
        recipe.release = resigned::release;
        recipe.participants = () -> candidates(new LeaderSelector(client, path, listener).getParticipants());
        return recipe;
    }

    /** The ids in order, with a star after the leader's. */
    private static List<String> candidates(Collection<Participant> participants) {
        return participants.stream().map(one -> one.getId() + (one.isLeader() ? "*" : "")).collect(Collectors.toList());
    }
}
